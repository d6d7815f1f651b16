"""Whole runs on envs that change the process, end it, or cannot be forked, and on bounds that stand for none."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from pytorch_lightning.callbacks import LambdaCallback

from lit_ppo import PPO
from lit_ppo.support.errors import BadInput
from tests.helpers import TINY, Spy, assert_equal, checkpoint, cli, fit, refusal, rows, train
from tests.slipping_envs import Agents, Task, warnings_given
from tests.toy_envs import Sign

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "total_steps": 48}
MODULE = """
import sys, warnings
import gymnasium as gym
from tests.toy_envs import Counter

def trip(place):
    if place == {place!r}:
        {statement}

trip("import")

class Mine(Counter):
    def __init__(self):
        super().__init__()
        trip("constructor")

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed >= 3 * 2**29:
            trip("test")
        return super().reset(seed=seed)

    def step(self, action):
        if self.total == 20:
            trip("step")
        return super().step(action)

def wrap(env):
    trip("wrapper")
    return env

gym.registry.pop("Mine-v0", None)
gym.register("Mine-v0", Mine)
"""


def write_module(place, statement):
    Path("mine.py").write_text(MODULE.format(place=place, statement=statement))


@pytest.mark.parametrize(
    ("place", "env"),
    [("import", "mine:Mine-v0"), *((own, "mine.Mine") for own in ("import", "constructor", "step", "wrapper"))],
)
def test_an_env_cannot_turn_the_runs_warnings_into_errors_but_may_hide_its_own(place, env):
    write_module(place, "warnings.simplefilter('error'); warnings.filterwarnings('ignore', 'known')")
    callback = LambdaCallback(on_train_epoch_end=lambda *_: warnings.warn("harmless", stacklevel=1))
    with pytest.warns(UserWarning, match="harmless"):
        assert train(None, callback, env=env, wrappers=["mine.wrap"], **SMALL).current_epoch == 3
        assert any(own[1] and own[1].pattern == "known" for own in warnings.filters)


def test_an_env_may_have_numpy_raise_on_every_floating_point_error():
    task = partial(Task, show=lambda number: [number + 1e-60])
    with np.errstate(all="raise"):
        assert train(env=task, replay={"min_size": 1}, **SMALL).current_epoch == 3


@pytest.mark.parametrize("place", ["import", "constructor", "wrapper"])
def test_an_exit_while_the_env_is_made_is_refused(place, capsys):
    write_module(place, "sys.exit(0)")
    message = refusal(capsys, f"{TINY} --data.env mine.Mine --data.wrappers [mine.wrap]")
    assert "'mine." in message or "mine.wrap" in message
    assert "called sys.exit(0)" in message and "mine.py at line 8" in message


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_an_exit_in_a_step_fails_the_run_and_keeps_its_checkpoint(vectorization, capsys):
    write_module("step", "sys.exit(0)")
    options = f"--data.env mine.Mine --data.vectorization {vectorization} --checkpoint.every_seconds 0"
    fit(f"{TINY} {options} --evaluation.episodes 0 --run_dir run", 1)
    message = capsys.readouterr().err
    assert "of data.env (Mine) called sys.exit(0)" in message and "Traceback" not in message
    assert checkpoint("run")["data"]["history"]["env_steps"] == 32 and len(rows("run")) == 1


def test_an_exit_in_an_evaluation_fails_the_command(capsys):
    write_module("test", "sys.exit(0)")
    fit(f"{TINY} --data.env mine.Mine --data.total_steps 1 --run_dir run")
    cli("test --ckpt_path run/checkpoints/last.ckpt", 1)
    assert "of data.env (Mine) called sys.exit(0)" in capsys.readouterr().err


def test_a_run_does_not_log_a_cost_that_is_not_a_number_and_a_limit_refuses_it():
    task = partial(Task, info=lambda: {"cost": {"holding": 1.0}})
    metrics = train(env=task, **SMALL).callback_metrics
    assert "episode/return" in metrics and "episode/cost" not in metrics
    for model, keys in [(PPO(lagrangian={"cost_limit": 1}), []), (PPO(), ["cost"])]:
        with pytest.raises(BadInput, match="not one number"):
            train(model, env=task, info_keys=keys, **SMALL)


class Reach(Sign):
    """The best action is 1 + half the observation. No constant one loses less than 0.25."""

    def __init__(self, low, high):
        super().__init__()
        self.action_space = Dict(push=Box(low, high, (1,)))

    def reward(self, action):
        return -(float(action["push"][0] - 1 - self.last[0] / 2) ** 2)


@pytest.mark.parametrize(
    ("low", "high", "wrap"), [(-100, 100, None), (-1e10, 1e10, None), (0, 1e10, None), (-5, 100, Agents)]
)
def test_a_run_refuses_wide_bounds_and_learns_with_the_advice(low, high, wrap):
    def env():
        return wrap(Reach(low, high)) if wrap else Reach(low, high)

    with pytest.raises(BadInput, match=r"--model\.network\.action_scale 1,"):
        train(env=env, **SMALL | {"total_steps": 1})
    with warnings_given() as texts:
        model = PPO(learning_rate=0.01, network={"action_scale": 1, "hidden_sizes": [16], "log_std_init": 0})
        train(
            model, spy := Spy(), env=env, num_envs=8, rollout_steps=32, passes=10, num_minibatches=2, total_steps=3072
        )
    assert spy.rows[-1]["episode/return"] > -0.2 and not texts


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_an_env_that_cannot_be_forked_gives_the_same_run_under_another_start_method(method, capfd):
    Path("unforkable.py").write_text(
        "import os\nfrom tests.toy_envs import Picky\nIMPORTED_IN = os.getpid()\n"
        "make = lambda: Picky() if os.getpid() == IMPORTED_IN else os._exit(3)"
    )
    options = f"{TINY} --data.env unforkable.make --data.num_envs 1 --data.total_steps 48 --evaluation.episodes 0"
    fit(f"{options} --run_dir sync")
    fit(f"{options} --data.vectorization async --data.start_method fork", 1)
    assert "set data.start_method to spawn" in capfd.readouterr().err
    fit(f"{options} --data.vectorization async --data.start_method {method} --run_dir async")
    assert rows("async") == rows("sync")
    assert_equal(checkpoint("async")["state_dict"], checkpoint("sync")["state_dict"])


def test_settings_that_cannot_reach_a_spawned_worker_are_refused():
    with Path("log").open("w") as file, pytest.raises(BadInput, match=r"data\.start_method is fork.* must pickle"):
        train(env=lambda log: Task(), env_kwargs={"log": file}, vectorization="async", start_method="spawn", **SMALL)
