"""Processes that start afresh, as all do on Windows, know the envs that the user's script registered."""

import sys
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from tests.helpers import TINY, Spy, rows, run, train
from tests.toy_envs import Counter

# Each process of the script imports it, and so loses what Windows lacks.
ON_WINDOWS = """
import os, signal, sys
del signal.pthread_sigmask
import gymnasium as gym, pytorch_lightning
from tests.toy_envs import Counter
del os.fork, os.register_at_fork
from lit_ppo.cli import main

if __name__ == "__main__":
    class Short(Counter):
        pass

    gym.register("Short-v0", "__main__:Short", kwargs={"length": 2})
    sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(("env", "method"), [("Short-v0", "spawn"), (lambda: gym.make("Short-v0"), "forkserver")])
def test_a_worker_gets_an_id_that_the_script_registered(env, method, monkeypatch):
    monkeypatch.setitem(gym.registry, "Short-v0", EnvSpec("Short-v0", lambda: Counter(9), max_episode_steps=2))
    workers = {"vectorization": "async", "num_workers": 1, "start_method": method}
    train(None, spy := Spy(), env=env, num_envs=2, rollout_steps=4, total_steps=8, **workers)
    assert spy.rows[-1]["episode/length"] == 2


def test_a_sweep_runs_without_fork_and_signal_masks():
    Path("script.py").write_text(ON_WINDOWS)
    options = f"{TINY} --data.env Short-v0 --data.total_steps 32 --seeds 1 --output out"
    run([sys.executable, "script.py", "sweep", *options.split()])
    (metrics,) = Path("out").rglob("metrics.csv")
    assert rows(metrics.parent)[-1]["episode/length"] == 2
