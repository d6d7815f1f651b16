"""Where an env leaves something open, the run takes the one sensible reading, or asks."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import FilterObservation, FlattenObservation, TransformAction
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from lit_ppo import BadInput
from lit_ppo.envs.make import EnvMaker
from tests.helpers import Spy, train
from tests.slipping_envs import KINDS, Agents, Task, make_envs, roll

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 32}


class ThreeSteps(VectorEnv):
    """Declares no mode, and resets in the same step. Only an episode's last step pays."""

    single_observation_space, single_action_space = Discrete(3), Discrete(2)

    def __init__(self, num_envs, convert=np.asarray, gives_final=False):
        self.num_envs, self.convert, self.gives_final, self.metadata = num_envs, convert, gives_final, {}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.each(0), {}

    def step(self, action):
        self.t = (self.t + 1) % 3
        info = {"final_obs": self.each(2)} if self.gives_final and not self.t else {}
        return self.each(self.t), self.each(float(not self.t)), self.each(not self.t), self.each(False), info

    def each(self, value):
        return self.convert([value] * self.num_envs)


def next_step_undeclared():
    envs = SyncVectorEnv([Task] * 2, autoreset_mode=AutoresetMode.NEXT_STEP)
    envs.metadata = {}
    return envs


@pytest.mark.parametrize(
    ("env", "mode"),
    [
        (ThreeSteps, "same_step"),
        (partial(ThreeSteps, convert=torch.tensor), "same_step"),
        (next_step_undeclared, "next_step"),
    ],
)
def test_an_undeclared_autoreset_mode_is_asked_for_and_then_every_step_counts(env, mode):
    with pytest.raises(BadInput, match=r"data\.autoreset"):
        train(None, spy := Spy(), env=env, **SMALL)
    assert spy.batches == [[]]
    train(None, spy := Spy(), env=env, autoreset=mode, **SMALL)
    assert spy.rows[-1]["episode/length"] == 3


def test_final_observations_settle_the_mode():
    train(None, spy := Spy(), env=partial(ThreeSteps, gives_final=True), **SMALL)
    assert (spy.rows[-1]["episode/length"], spy.rows[-1]["episode/return"]) == (3, 1)


def test_scoring_needs_no_mode_since_it_takes_each_envs_first_episode():
    segment = roll(EnvMaker(ThreeSteps, {}, is_for_scoring=True).vector(2), steps=3)
    assert segment.reward.sum(0).tolist() == [1, 1]


IMAGE = Box(0, 255, (4, 4, 3), np.uint8)


class Raw(gym.vector.VectorWrapper):
    """Gives the values as they are, where Gymnasium's vector envs would cast them."""

    def __init__(self, space, value):
        super().__init__(SyncVectorEnv([partial(Task, space, lambda _: space.sample())] * 2))
        self.obs = torch.full((2, *space.shape), value)

    def reset(self, **kwargs):
        return self.obs, super().reset(**kwargs)[1]

    def step(self, actions):
        return self.obs, *super().step(actions.numpy())[1:]


def showing(kind, space, value):
    if kind == "vector":
        return Raw(space, value)
    return make_envs(kind, partial(Task, space, lambda _: np.full(space.shape, value)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("space", "value"),
    [(Box(0, 255, (1,), np.uint8), 0.9), (Box(-1000, 1000, (2,), np.int32), -100.25), (IMAGE, 0.5)],
)
def test_fractions_that_an_integer_box_would_lose_are_refused(kind, space, value):
    with pytest.raises(BadInput, match=f"dtype {space.dtype}.* float32"):
        roll(showing(kind, space, value), steps=70)


@pytest.mark.parametrize("kind", ["sync", "vector", "agents"])
def test_an_image_that_was_resized_to_floats_is_taken(kind):
    seen = roll(showing(kind, IMAGE, 127.5), steps=70).step.obs
    assert any((part == 127).all() for part in seen.values())


def test_such_an_image_may_start_dark_and_go_dark_again():
    levels = iter([0.25] * 10 + [200.5] + [0.25] * 200)
    envs = EnvMaker(partial(Task, IMAGE, lambda _: np.full(IMAGE.shape, next(levels))), {}).vector(1)
    assert roll(envs, steps=100).step.obs["obs"].unique().tolist() == [0, 200]


def test_a_policy_that_was_trained_without_the_fractions_is_scored_without_them():
    task = partial(Task, Box(0, 1000, (1,), np.int32), lambda _: [12.7])
    assert (roll(EnvMaker(task, {}, is_for_scoring=True).vector(2)).step.obs["obs"] == 12).all()


def one_legal():
    """Shows a number, and allows only the action of the same parity."""
    space = Dict(action_mask=MultiBinary(2), number=Box(0, 2, (1,)))
    return Task(space, lambda n: {"action_mask": np.int8([n % 2 == 0, n % 2]), "number": np.float32([n])})


class NumberOnly(BaseParallelWrapper):
    def observation_space(self, agent):
        return self.env.observation_space(agent)["number"]

    def reset(self, seed=None, options=None):
        seen, infos = self.env.reset(seed=seed, options=options)
        return {agent: obs["number"] for agent, obs in seen.items()}, infos

    def step(self, actions):
        seen, *rest = self.env.step(actions)
        return {agent: obs["number"] for agent, obs in seen.items()}, *rest


FILTER = partial(FilterObservation, filter_keys=["number"])


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        (one_legal, [FlattenObservation]),
        (one_legal, [FILTER, gym.wrappers.RecordEpisodeStatistics]),
        (lambda: SyncVectorEnv([lambda: FILTER(one_legal())] * 2), []),
        (lambda: SyncVectorEnv([one_legal] * 2), [gym.wrappers.vector.FlattenObservation]),
        (lambda: Agents(one_legal()), [NumberOnly]),
    ],
)
def test_a_mask_that_a_wrapper_hides_is_still_obeyed(env, wrappers):
    step = roll(EnvMaker(env, {}, wrappers).vector(2), steps=12).step
    number = next(part for name, part in step.obs.items() if name in ("obs", "number", "@agents/7"))[..., -1]
    acts = step.active & step.obs.get("@active", step.active[..., None])[..., 0]
    assert step.action_mask[acts].tolist() == [[n % 2 == 0, n % 2 == 1] for n in number[acts].tolist()]


def test_a_games_mask_that_a_wrapper_hides_is_still_obeyed():
    class BoardOnly(BaseWrapper):
        def observation_space(self, agent):
            return self.env.observation_space(agent)["observation"]

        def observe(self, agent):
            return self.env.observe(agent)["observation"]

    assert train(env=tictactoe_v3.raw_env, wrappers=[BoardOnly], **SMALL).model.policy.actor_critics["player"].saw_masks


def test_a_hidden_mask_is_refused_if_a_wrapper_also_changes_the_actions():
    swap = partial(TransformAction, func=lambda action: 1 - action, action_space=Discrete(2))
    with pytest.raises(BadInput, match="hides the observation's action_mask, and TransformAction changes"):
        roll(EnvMaker(one_legal, {}, [FlattenObservation, swap]).vector(2))
