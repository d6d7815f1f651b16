"""Integer actions with a mask that has a row, or an axis, for each of their numbers."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from lit_ppo import BadInput, Roller
from lit_ppo.envs.action_masks import with_masked_choices
from lit_ppo.envs.make import EnvMaker
from lit_ppo.rollout.roller import Actor
from tests import toy_envs
from tests.helpers import TINY, fit, make_policy, rows
from tests.integration.envs.test_arrays import Tensors


class OneLegal(gym.Env):
    """Allows one action, drawn anew at each step, and pays 1 for it."""

    def __init__(self, action_space, shape):
        self.action_space, self.observation_space = action_space, Dict(action_mask=MultiBinary(shape))

    def reset(self, *, seed=None, options=None):
        self.legal, mask = self.action_space.sample(), np.zeros(self.observation_space["action_mask"].shape, np.int8)
        index = self.legal - (self.action_space.low if isinstance(self.action_space, Box) else self.action_space.start)
        if len(mask) == len(index):
            mask[np.arange(len(index)), index] = 1
        else:
            mask[tuple(index)] = 1
        return {"action_mask": mask}, {}

    def step(self, action):
        reward = float(action in self.action_space and (action == self.legal).all())
        return self.reset()[0], reward, False, False, {}


def roll(envs, steps):
    with closing(envs):
        policy = make_policy(toy_envs.Drifting(envs.single_observation_space, envs.single_action_space))
        return Roller(envs, Actor(policy, torch.Generator()), seed=0).roll(steps)


@pytest.mark.parametrize("kind", ["single", "flattened", "vector", "tensors"])
@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (Box(-1, 2, (3,), np.int32), (3, 4)),
        (Box(np.array([1, 0, 0]), np.array([4, 1, 4]), dtype=np.int16), (4, 2, 5)),
        (MultiDiscrete([5, 3], start=[2, 0]), (5, 3)),
    ],
)
def test_the_env_gets_the_one_action_that_its_mask_allows(kind, space, shape):
    single = partial(OneLegal, space, shape)
    vector = partial(gym.vector.SyncVectorEnv, [single] * 2)
    wrapped = {"flattened": lambda: gym.wrappers.FlattenObservation(single()), "tensors": lambda: Tensors(vector())}
    env = ({"single": single, "vector": vector} | wrapped)[kind]
    assert roll(EnvMaker(env, {}).vector(2), 10).reward.all()


def test_a_mask_that_could_be_either_is_refused():
    with pytest.raises(BadInput, match="a row or an axis"):
        with_masked_choices(OneLegal(Box(0, 1, (2,), int), (2, 2)))


def test_minesweeper_opens_only_closed_squares():
    envs = EnvMaker("envpool:Minesweeper-v0", {}).vector(4)
    assert envs.single_action_space == Discrete(100)
    segment = roll(envs, 20)
    before, after = (
        board.flatten(2).gather(2, segment.action["action"][..., None])
        for board in (segment.step.obs["board"], segment.next_obs["board"])
    )
    assert (before == -1).all() and (after[~segment.terminated] >= 0).all()


@pytest.mark.parametrize("task", ["Cleaner-v0 --data.num_envs 64", "Tetris-v0", "Connector-v2"])
def test_a_jumanji_task_trains(task):
    fit(f"{TINY} --data.env envpool:{task} --data.total_steps 32 --evaluation.max_steps 20 --run_dir run")
    assert "eval/return" in rows("run")[-1]
