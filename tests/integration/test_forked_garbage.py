"""A forked process must not free what its parent has discarded: that may own threads, which the child lacks."""

import gc
import os
from pathlib import Path

import pytest

from lit_ppo.tools.experiments.pool import Job, Pool
from tests import toy_envs
from tests.helpers import train


class Garbage:
    def __init__(self):
        self.itself, self.notes = self, Path("freed").absolute()

    def __del__(self):
        with self.notes.open("a") as notes:
            print(os.getpid(), file=notes)


class Collecting(toy_envs.Counter):
    parent = os.getpid()

    def reset(self, **options):
        if os.getpid() != self.parent:
            gc.collect()
        return super().reset(**options)


def run_a_job():
    with Pool(lambda arguments: 0 * gc.collect(), size=1) as pool:
        assert [outcome.code for outcomes in pool.run([Job("job", [], Path("job"))]) for outcome in outcomes] == [0]


def step_in_a_worker():
    train(env=Collecting, vectorization="async", start_method="fork", num_envs=1, rollout_steps=8, total_steps=8)


@pytest.mark.parametrize("fork", [run_a_job, step_in_a_worker])
def test_only_the_parent_frees_its_garbage(fork):
    gc.disable()
    try:
        Garbage()
        fork()
    finally:
        gc.enable()
    gc.collect()
    assert Path("freed").read_text().split() == [str(os.getpid())]
