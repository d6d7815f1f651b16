import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode

from lit_ppo import Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.rollout.roller import Actor
from lit_ppo.support.errors import TrainingError
from tests import toy_envs
from tests.helpers import assert_equal, make_policy

SOURCES = pytest.mark.parametrize("source", ["info", "observation", "method"])


def roll(envs, steps):
    torch.manual_seed(0)
    policy = make_policy(toy_envs.Drifting(envs.single_observation_space, envs.single_action_space))
    try:
        return Roller(envs, Actor(policy, torch.Generator()), seed=0).roll(steps)
    finally:
        envs.close()


def masks_of_one_env(seed, length, steps):
    env, masks = toy_envs.Picky(length=length), []
    env.reset(seed=seed)
    for _ in range(steps):
        masks.append(env.mask.astype(bool).tolist())
        if env.step(env.mask.argmax() - 1)[3]:
            env.reset()
    return masks


@SOURCES
@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_users_vector_env_gives_each_real_step_its_own_mask(kind, mode, source):
    """Every episode's last mask is all false, so that of a filler step is too."""
    makers = [lambda length=length: toy_envs.Picky(source, length=length) for length in (2, 3)]
    step = roll(kind(makers, autoreset_mode=mode), 12).step
    for env, length in enumerate((2, 3)):
        seen = step.action_mask[step.active[:, env], env].tolist()
        assert len(seen) >= 8 and seen == masks_of_one_env(env, length, len(seen))


@SOURCES
def test_a_wrapped_env_that_cannot_be_pickled_has_the_same_masks_under_async(source):
    wrappers = [{"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 5}}]
    makers = [EnvMaker(toy_envs.Picky, {"source": source}, wrappers, kind) for kind in ("sync", "async")]
    in_turn, in_workers = (roll(maker.vector(2), 12) for maker in makers)
    assert_equal(in_workers, in_turn)
    assert in_turn.step.action_mask[:5, 1].tolist() == masks_of_one_env(1, 7, 5)


@pytest.mark.parametrize("make", [EnvMaker.vector, lambda maker, count: toy_envs.vector("NextStep", count, maker.make)])
def test_structured_masks_may_come_at_only_some_steps(make):
    class Sometimes(toy_envs.Counter):
        action_space = Dict(a=Discrete(2), b=MultiDiscrete([2, 1]))

        def info(self):
            return {"action_mask": {"b": np.array([0, 1, 1])}} if self.t == 1 else {}

    mask = roll(make(EnvMaker(Sometimes, {}), 2), 3).step.action_mask
    assert mask[:, 1].int().tolist() == [[1] * 5, [1, 1, 0, 1, 1], [1] * 5]


def test_a_mask_with_no_legal_choice_names_the_env_the_part_and_the_step():
    class Stuck(toy_envs.Counter):
        action_space = MultiDiscrete([2, 2])

        def info(self):
            return {"action_mask": [1, 1, 0, self.t != self.length - 1]}

    lengths = iter([9, 3])
    with pytest.raises(TrainingError, match=r"Env 1 gave .* no legal choice for 'action\[1\]' at step 2"):
        roll(EnvMaker(lambda: Stuck(next(lengths)), {}).vector(2), 5)
