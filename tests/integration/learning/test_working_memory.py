"""A size that a key makes absurd is refused at the start, by that key."""

import pytest
from gymnasium.spaces import Box

from lit_ppo.support import memory_limit
from tests.helpers import TINY, fit, refusal
from tests.toy_envs import Drifting

BIG = "--data.num_envs 1000 --data.rollout_steps 1000 --data.num_minibatches 1"
ATTENTION = "--model.network.memory '{class_path: attention, init_args: {%s}}'"
IMAGES = "--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [3,12,12]"
LARGE_IMAGES = f"{IMAGES} --data.env_kwargs.shape [3,200,200]"


@pytest.fixture(autouse=True)
def four_gib(monkeypatch):
    monkeypatch.setattr(memory_limit, "_cgroup_limits", lambda: [(4 * 2**30, "a small machine")])


@pytest.mark.parametrize(
    ("options", "key"),
    [
        (f"{BIG} --model.network.hidden_sizes [2000]", "data.minibatch_size"),
        (
            f"{BIG} --model.network.hidden_sizes [2000] --data.minibatch_size 64 --data.value_batch_size 1e6",
            "data.value_batch_size",
        ),
        ("--model.network.hidden_sizes [2000] --data.replay '{capacity: 1e6, batch_size: 1e6}'", "replay.batch_size"),
        (f"{BIG} --data.rollout_steps 100 {IMAGES} --model.network.encoder board", "data.minibatch_size"),
        (
            f"{ATTENTION % 'window: 4096, heads: 64'} --data.rollout_steps 4096 --data.chunk_length 4096",
            "data.chunk_length",
        ),
        (f"{ATTENTION % 'window: 4096, head_size: 4096'} --model.network.memory_layers 50", "window x head_size"),
        (f"{IMAGES} --model.network.encoder '{{class_path: board, init_args: {{channels: [100000]}}}}'", "channels"),
        (f"{LARGE_IMAGES} --model.signals.rnd.init_args.hidden_size 4096", "hidden_size"),
        (f"{LARGE_IMAGES} --model.signals.count.init_args.bits 4096", "bits"),
        (
            f"--data.env {__name__}.many_joints --model.network.head gsde "
            "--model.network.hidden_sizes [1000] --data.num_envs 1000",
            "data.num_envs",
        ),
    ],
)
def test_a_size_that_cannot_fit_is_refused_by_its_key(options, key, capsys):
    assert key in refusal(capsys, f"{TINY} {options}")


def many_joints():
    return Drifting(Box(0, 1, (1,)), Box(-1, 1, (1000,)))


def test_the_same_network_trains_in_smaller_minibatches():
    fit(f"{TINY} --model.network.hidden_sizes [2000] --data.total_steps 32")


def test_ulimit_counts_as_a_limit(monkeypatch):
    monkeypatch.setattr("psutil.Process.rlimit", lambda process, resource: (2**30, 2**30))
    assert memory_limit.memory_limit() == (2**30, "the memory that ulimit -v allows")
