from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from lit_ppo.envs.infos import LAST_INFO
from lit_ppo.envs.sync import Adapter, SyncEnvs


class Sometimes(gym.Wrapper):
    """Gives a cost and a mask at only some steps, so that the envs' infos differ in their keys."""

    def step(self, action):
        *rest, info = self.env.step(action)
        if self.np_random.random() < 0.5:
            info = {"cost": self.np_random.random(), "action_mask": np.array([1, action])}
        return *rest, info


def assert_equal(ours, theirs):
    *arrays, infos = ours
    np.testing.assert_equal(arrays, list(theirs[:-1]))
    assert infos.keys() == theirs[-1].keys()
    for key in (key for key in infos if not key.startswith("_")):
        given = theirs[-1][f"_{key}"]
        np.testing.assert_equal(infos[f"_{key}"], given)
        for own, other in zip(infos[key][given], theirs[-1][key][given], strict=True):
            np.testing.assert_equal(*((own[0], other[0]) if key == LAST_INFO else (own, other)))


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1"])
def test_steps_and_partial_resets_equal_those_of_gymnasiums_vector_env(name):
    makers = [partial(lambda index: Adapter(Sometimes(gym.make(name)), index), index) for index in range(3)]
    both = SyncEnvs([make() for make in makers]), SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
    assert_equal(*(envs.reset(seed=5) for envs in both))
    partial_resets = 0
    for action in np.random.default_rng(0).integers(2, size=(100, 3)):
        ours, theirs = (envs.step(action) for envs in both)
        assert_equal(ours, theirs)
        if (ended := theirs[2] | theirs[3]).any():
            partial_resets += not ended.all()
            assert_equal(*(envs.reset(options={"reset_mask": ended}) for envs in both))
    assert partial_resets


@pytest.mark.parametrize("count", [1, 3])
def test_it_needs_one_action_for_each_env(count):
    envs = SyncEnvs([Adapter(gym.make("CartPole-v1"), index) for index in range(2)])
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=f"{count} actions for 2 envs"):
        envs.step(np.zeros(count, int))
