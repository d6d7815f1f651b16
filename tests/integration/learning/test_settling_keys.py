"""What an env leaves open is refused with the key that settles it, and a stored run keeps the reading that it had."""

import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from lit_ppo import PPO, BadInput, Roller, RolloutDataModule, TensorEnv, load_agent
from lit_ppo.envs.make import EnvMaker
from lit_ppo.runs.storage.migrations.old_configs import SECTIONS, migrate_config
from tests import toy_envs
from tests import toy_simulators as toys
from tests.helpers import TINY, Spy, cli, fit, make_trainer, refusal, rows, train
from tests.integration.learning.test_simulator_conventions import Goal, always, single

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 16}
MASKS = {"method": [1, 0, 0], "info": [0, 1, 0], "observation": [0, 0, 1]}


class Disagrees(gym.Env):
    """Each source of a mask allows another action, and the reward is the action."""

    observation_space, action_space = Dict(action_mask=MultiBinary(3)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        return {"action_mask": np.int8(MASKS["observation"])}, {"action_mask": np.int8(MASKS["info"])}

    def step(self, action):
        obs, info = self.reset()
        return obs, float(action), True, False, info

    def action_masks(self):
        return np.int8(MASKS["method"])


class DisagreesInTorch(TensorEnv):
    observation_space, action_space = Disagrees.observation_space, Disagrees.action_space

    def reset(self, count, generator):
        return {"action_mask": torch.tensor([MASKS["observation"]] * count, dtype=torch.int8)}

    def step(self, state, action, noise):
        return state, action.float(), action >= 0

    def action_masks(self, state):
        return torch.tensor([MASKS["method"]] * len(state["action_mask"]), dtype=torch.bool)


def in_a_vector_env():
    return gym.vector.SyncVectorEnv([Disagrees] * 2)


@pytest.mark.parametrize("env", [Disagrees, in_a_vector_env, DisagreesInTorch])
def test_masks_that_disagree_are_refused_until_one_is_chosen(env):
    with pytest.raises(BadInput, match=r"disagree.* data\.action_mask to"):
        train(env=env, **SMALL)
    for source in MASKS.keys() - ({"info"} if env is DisagreesInTorch else set()):
        train(model := PPO(), spy := Spy(), env=env, action_mask=source, **SMALL)
        assert spy.rows[0]["episode/return"] == np.argmax(MASKS[source])
        assert model.agent(deployed := Disagrees()).act(*deployed.reset()) == np.argmax(MASKS[source])


def test_the_chosen_mask_is_stored_for_scoring_and_deploying(capsys):
    fit(f"{TINY} --data.env {__name__}.Disagrees --data.action_mask observation --data.total_steps 32 --run_dir run")
    assert load_agent("run/checkpoints/last.ckpt").act(*Disagrees().reset()) == 2
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 2")
    assert "mean 2" in capsys.readouterr().out


def test_an_env_with_no_mask_in_its_info_is_masked_by_its_observation():
    class Partly(Disagrees):
        action_masks = property()  # so it has none

        def __init__(self, has_info):
            self.has_info = has_info

        def reset(self, *, seed=None, options=None):
            obs, info = super().reset()
            return obs, info if self.has_info else {}

    vector = partial(gym.vector.SyncVectorEnv, [partial(Partly, False), partial(Partly, True)])
    envs = EnvMaker(vector, {}, mask_source="info").vector(2)
    mask = Roller(envs, lambda step, memory: (torch.zeros(2, dtype=int), None, None)).roll(1).step.action_mask
    assert mask[0].int().tolist() == [MASKS["observation"], MASKS["info"]]


class Silent:
    """Has no `time_outs`. Env 0 fails at its third step, and env 1 is cut `late` steps after the limit."""

    num_actions, max_episode_length = 1, 6

    def __init__(self, num_envs, late=0, shows_counters=True):
        self.num_envs, self.late, self.steps = num_envs, late, torch.zeros(num_envs, dtype=torch.long)
        if shows_counters:
            self.episode_length_buf = self.steps

    def get_observations(self):
        return torch.zeros(self.num_envs, 1)

    def step(self, actions):
        self.steps += 1
        dones = self.steps >= torch.tensor([3, self.max_episode_length + self.late])
        self.steps[dones] = 0
        return self.get_observations(), torch.ones(self.num_envs), dones, {}


def endings(env, time_outs=None, **kwargs):
    """Return the steps at which episodes terminated, and those at which they were truncated."""
    segment = Roller(EnvMaker(env, kwargs, time_outs=time_outs).vector(2), always(1.0, 2)).roll(7)
    return [(flags.nonzero()[:, 0] + 1).tolist() for flags in (segment.terminated, segment.truncated)]


@pytest.mark.parametrize("shows_counters", [True, False])
@pytest.mark.parametrize("late", [-1, 0, 1])
def test_a_time_limit_with_no_time_outs_is_refused_until_it_is_called_one_thing_or_the_other(late, shows_counters):
    env = partial(Silent, late=late, shows_counters=shows_counters)
    with pytest.raises(BadInput, match=r"data\.time_outs to at_limit .* flagged"):
        endings(env)
    assert endings(env, "at_limit") == [[3, 6], [6 + late]]
    assert endings(env, "flagged") == [sorted([3, 6, 6 + late]), []]


def test_a_simulator_that_says_that_its_limit_is_the_end_or_flags_it_needs_no_key():
    finite = type("Own", (Silent,), {"cfg": SimpleNamespace(is_finite_horizon=True)})
    assert endings(finite) == [[3, 6, 6], []]
    assert endings(toys.RslRl)[1]


def test_maniskills_success_is_a_termination_only_if_the_key_says_so():
    assert endings(Goal) == [[], []]
    assert endings(Goal, "flagged") == [sorted([*range(1, 8)] * 2), []]


def wide(low=-100.0, high=100.0):
    return toy_envs.Drifting(Box(0, 1, (1,)), Dict(kind=Discrete(2), push=Box(low, high, (1,))))


@pytest.mark.parametrize(
    ("options", "half"),
    [("", 100), ("--data.env_kwargs '{low: 0, high: 1000}'", 500), ("--model.network.head squashed", 100)],
)
def test_wide_bounds_are_refused_before_the_run_starts_with_both_answers(options, half, capsys):
    message = refusal(capsys, f"{TINY} --data.env {__name__}.wide {options}")
    assert "action_scale 1," in message and f"action_scale {half}." in message


def test_half_the_range_as_the_scale_gives_the_whole_range():
    with pytest.raises(BadInput, match="action_scale"):
        train(env=wide, **SMALL)
    train(model := PPO(network={"action_scale": 500}), env=partial(wide, 0, 1000), **SMALL)
    assert model.policy.heads["push"].to_env(torch.tensor([[-1.0], [1]])).flatten().tolist() == [0, 1000]


@pytest.mark.parametrize("env", ["Pendulum-v1", "InvertedPendulum-v5", partial(wide, 100, 200), partial(wide, -10, 10)])
def test_ordinary_bounds_need_no_key(env):
    train(env=env, **SMALL)


def test_a_stored_run_with_wide_bounds_resumes_and_can_start_another(monkeypatch):
    options = f"{TINY} --data.env {__name__}.wide --data.total_steps 64"
    with monkeypatch.context() as earlier_release:
        for caller in ("cli.fit", "datamodule"):
            earlier_release.setattr(f"lit_ppo.{caller}.check_bounds_are_meant", lambda policy: None)
        fit(f"{options} --run_dir run --trainer.max_epochs 1")
    fit(f"{options} --run_dir run")
    fit(f"{options} --run_dir next --init_from run/checkpoints/last.ckpt")
    scaler = load_agent("next/checkpoints/last.ckpt").policy.heads["push"].scaler
    assert scaler.radius == 100 and len(rows("run")) == 2


def with_groups(groups):
    return gym.vector.SyncVectorEnv([partial(single, groups)] * 2)


@pytest.mark.parametrize(("groups", "seen"), [("[policy,critic]", []), ("[actor,critic,camera]", ["actor"])])
def test_a_stored_run_keeps_its_actors_groups(groups, seen, monkeypatch):
    options = f"{TINY} --data.env {__name__}.with_groups --data.env_kwargs.groups {groups} --data.total_steps 64"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(sys.modules[RolloutDataModule.__module__], "actor_groups", lambda env: seen)
        fit(f"{options} --run_dir run --trainer.max_epochs 1")
    fit(f"{options} --run_dir run")
    model, groups = PPO.load_from_checkpoint("run/checkpoints/last.ckpt"), groups.strip("[]").split(",")
    assert set(model.policy.actor_inputs) == set(seen or groups) and rows("run")[-1]["env_steps"] >= 64
    make_trainer().test(model, datamodule=RolloutDataModule(partial(with_groups, groups)), verbose=False)


def test_an_earlier_releases_config_keeps_the_readings_that_it_had():
    data = {"env": "mjlab:Task", "env_kwargs": {}, "critic_keys": []}
    old = {name: {} for name in SECTIONS} | {"data": data, "evaluation": {"opponent": "random"}}
    kept = {"action_mask": "method", "time_outs": "flagged", "env_kwargs": {"clip_actions": None}}
    assert migrate_config(old)["data"].items() >= kept.items()
