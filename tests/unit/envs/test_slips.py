"""An env's ways of returning the same step change nothing, and what has no one reading gets a message."""

import re
import sys
from contextlib import closing, nullcontext
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_ppo import Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.support.errors import BadInput, TrainingError
from tests.helpers import assert_equal
from tests.slipping_envs import ARRAYS, FLAGS, INFOS, KINDS, Agents, Task, make_envs, roll

SPACES = {"box": (Box(0, 2, (1,)), lambda n: np.array([n], np.float32)), "discrete": (Discrete(3), int)}
FORMS = st.fixed_dictionaries(
    {
        "obs": st.sampled_from([*ARRAYS]),
        "reward": st.sampled_from([*ARRAYS]),
        "flags": st.sampled_from([*FLAGS]),
        "info": st.sampled_from([*INFOS]),
        "result": st.sampled_from([tuple, list]),
    }
)


def played(kind, space, **forms):
    segment = roll(make_envs(kind, partial(Task, *SPACES[space]), **forms))
    return segment.step.obs, segment.reward, segment.terminated, segment.truncated, segment.ended_obs


tidy = cache(played)


@pytest.mark.parametrize("kind", ["sync", "vector", "agents"])
@settings(max_examples=25)
@given(space=st.sampled_from([*SPACES]), forms=FORMS)
def test_the_form_of_a_step_changes_nothing(kind, space, forms):
    assert_equal(played(kind, space, **forms), tidy(kind, space))


def test_workers_take_the_same_slips():
    forms = {"obs": "plain", "reward": "gradient", "flags": "list", "info": "none", "result": list}
    obs, reward, terminated, truncated, _ = played("async", "box", **forms)
    assert_equal(reward, obs["obs"][..., 0] / 2)
    assert (terminated | truncated)[:, 0].tolist() == [False, False, True] * 2 + [False] * 2


def test_an_env_that_is_made_by_its_id_may_slip_too(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Slips-v0", partial(Task, show=float, info=lambda: None), max_episode_steps=9)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert_equal(roll(EnvMaker(spec.id, {}).vector(2)).step.obs, tidy("sync", "box")[0])


def test_envs_may_share_one_buffer():
    def show(number, buffer=np.zeros(1, np.float32)):  # noqa: B008
        buffer[0] = number
        return buffer

    assert_equal(roll(make_envs("sync", partial(Task, show=show))).step.obs, tidy("sync", "box")[0])


def test_one_flag_may_stand_for_all_agents():
    class Lone(Agents):
        def step(self, actions):
            seen, rewards, terminations, truncations, _ = super().step(actions)
            return seen, rewards, terminations[7], truncations[7], None

    assert_equal(roll(EnvMaker(lambda: Lone(Task()), {}).vector(2)).step.obs, tidy("agents", "box")[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cost", [{"holding": 1.0}, np.ones(2)])
def test_a_cost_that_is_not_a_number_is_not_logged_and_is_refused_if_it_is_asked_for(kind, cost):
    task = partial(Task, info=lambda: {"cost": cost})
    with closing(make_envs(kind, task)) as envs:
        roller = Roller(envs, lambda step, memory: (dict.fromkeys(["action", "7"], np.zeros(2, int)), None, None))
        roller.roll(3)
    assert [episode.totals for episode in roller.episodes.recent] == [{}, {}]
    with pytest.raises(BadInput, match=r"not one number, which model\.lagrangian, data\.info_keys"):
        roll(make_envs(kind, task), info_keys=["cost"])


class Raw(VectorWrapper):
    """Replaces the observations after Gymnasium has cast them."""

    def __init__(self, space, value, convert):
        super().__init__(gym.vector.SyncVectorEnv([partial(Task, space, lambda _: space.sample())] * 2))
        self.obs = convert(np.full((2, *space.shape), value))

    def reset(self, **kwargs):
        return self.obs, super().reset(**kwargs)[1]


@pytest.mark.parametrize("kind", ["sync", "agents", np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Box(-1, 1, (1,), np.int64), 0.5),
        (Box(0, 1, (1,), np.bool_), 0.5),
        (Box(0, 255, (1,), np.uint8), 300),
        (Box(0, 999, (1,), np.uint16), -1),
        (Box(-np.inf, np.inf, (1,), np.float16), 1e6),
        (Discrete(2), 0.5),
        (MultiBinary(1), 0.5),
    ],
)
def test_a_value_that_its_dtype_cannot_hold_is_refused(kind, space, value):
    with pytest.raises(BadInput) as refusal:
        roll(Raw(space, value, kind) if callable(kind) else make_envs(kind, partial(Task, space, lambda _: value)))
    assert f"holds {value:g}, which does not fit its space's dtype {space.dtype}." in str(refusal.value)


METHOD, INFO, SEEN = "action_masks()", 'info["action_mask"]', 'the observation\'s "action_mask"'


def masked(masks):
    seen = (Dict(action_mask=MultiBinary(2)), lambda _: {"action_mask": np.array(masks[SEEN])}) if SEEN in masks else ()
    env = Task(*seen, info=lambda: {"action_mask": np.array(masks[INFO])} if INFO in masks else {})
    if METHOD in masks:
        env.action_masks = lambda: np.array(masks[METHOD])
    return env


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("used", "other", "mask"),
    [
        (METHOD, INFO, [1, 1]),
        (METHOD, SEEN, [0, 1]),
        (INFO, SEEN, [1, 1]),
        (METHOD, INFO, [1] * 3),
        (INFO, SEEN, [1, 0]),
    ],
)
def test_masks_that_disagree_are_refused_by_both_names(kind, used, other, mask, monkeypatch):
    if used == METHOD:
        monkeypatch.setattr(Agents, "action_masks", lambda self: {7: self.inner.action_masks()}, raising=False)
    refused = pytest.raises(
        (BadInput, TrainingError), match=re.escape(f"in {used} and in {other}. Set data.action_mask")
    )
    with nullcontext() if mask == [1, 0] else refused:
        step = roll(make_envs(kind, partial(masked, {used: [1, 0], other: mask}))).step
        assert (step.action_mask[step.active] == torch.tensor([True, False])).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close", "action_masks"])
def test_an_env_that_exits_is_named(kind, method, monkeypatch):
    quitter = type("Quitter", (Task,), {method: lambda *_, **__: sys.exit(0)})
    if method in ("close", "action_masks"):
        monkeypatch.setattr(Agents, method, lambda self: getattr(self.inner, method)(), raising=False)
    with pytest.raises((BadInput, TrainingError), match=r"data\.env.* called sys\.exit\(0\), in .*test_slips\.py at"):
        roll(make_envs(kind, quitter))
