import threading
from contextlib import closing

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from lit_ppo import Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.support.errors import BadInput
from tests.helpers import assert_equal
from tests.toy_envs import Counter


def roller(env, seed=0):
    return Roller(EnvMaker(env, {}).vector(2), lambda step, memory: ([0, 0], None, None), seed=seed)


def test_infos_that_do_not_stack_and_rewards_in_arrays_are_taken():
    class Untidy(Counter):
        def reward(self, action):
            return np.array([2.0])

        def info(self):
            return {"path": np.zeros(self.length), "winner": None if self.length == 2 else 1}

    lengths = iter([1, 2])
    (rolled := roller(lambda: Untidy(next(lengths)))).roll(2)
    seen = [(episode.reward, len(episode.info["path"]), episode.info["winner"]) for episode in rolled.episodes.recent]
    assert seen == [(2, 1, 1), (2, 1, 1), (4, 2, None)]


class OldGenerator(Counter):
    def reset(self, *, seed=None, options=None):
        result = super().reset()
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return result

    def reward(self, action):
        return self.np_random.rand()


class ForgetsItsSeed(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset()

    def reward(self, action):
        return self.np_random.random()


class RandomOpponent(Counter):
    def __init__(self):
        super().__init__()
        self.action_space = Discrete(1000)

    def reward(self, action):
        return self.action_space.sample()


@pytest.mark.parametrize("env", [OldGenerator, ForgetsItsSeed, RandomOpponent])
def test_the_seed_decides_even_a_careless_env(env):
    first, again, other = (roller(env, seed).roll(8).reward for seed in (0, 0, 9))
    assert_equal(first, again)
    assert (first != other).any()


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("reset", lambda self: None, r"must return \(observation, info\)"),
        ("reset", lambda self, **kwargs: np.zeros(1), r"must return \(observation, info\)"),
        ("step", lambda self, action: (np.zeros(1), 0, False, {}), "not 4 values"),
        ("observe", lambda self: np.zeros(3), r"shape \(3,\), but its space has shape \(1,\)"),
        ("step", lambda self, action: None, "step must return .* not None"),
        ("observe", lambda self: None, "in env 0, 'obs' is None"),
        ("reward", lambda self, action: None, "env 0 gave the reward None"),
        ("info", lambda self: "done", "info must be a dict, not a str"),
        ("step", lambda self, action: (0, 0, [True, False], False, {}), r"terminated flag \[True, False\]"),
    ],
)
def test_an_env_that_breaks_the_interface_is_told_how(method, replacement, message):
    with pytest.raises(BadInput, match=message):
        roller(type("Broken", (Counter,), {method: replacement})).step()


def test_later_resets_get_no_options():
    class Listening(Counter):
        def reset(self, *, seed=None, options=None):
            heard.append(options)
            return super().reset(seed=seed)

    heard = []
    roller(Listening).roll(3)
    assert heard == [None] * 4


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_loose_dtypes_and_flags_are_taken_but_a_shape_that_changes_is_not(vectorization):
    class Loose(Counter):
        observation_space = Box(0, 9, (2,), np.uint8)

        def step(self, action):
            obs, reward, terminated, truncated, _ = super().step(action)
            return obs, reward, np.array([terminated]), truncated, {"lock": threading.Lock()}

        def observe(self):
            return np.full(2 if self.total < 5 else 1, float(self.t))

    with closing(EnvMaker(Loose, {}, (), vectorization).vector(1)) as envs:
        rolled = Roller(envs, lambda step, memory: ([0], None, None))
        assert rolled.roll(4).step.obs["obs"][:, 0, 1].tolist() == [0, 1, 2, 0]
        with pytest.raises(BadInput, match=r"env 0, 'obs' has shape \(1,\)"):
            rolled.step()
