import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from lit_ppo.envs.inspection import time_limit
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.wrapper_state import StatefulWrappers, freeze
from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.unit.envs.test_restore import play, restored


class Tally(gym.Wrapper):
    """Pays the steps of all episodes so far, plus a tenth of this episode's. It has no `t` until its first reset."""

    total = 0

    def reset(self, **kwargs):
        self.t = 0
        return self.env.reset(**kwargs)

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        reward, self.total, self.t = self.total + self.t / 10, self.total + 1, self.t + 1
        return obs, reward, *rest

    def state_dict(self):
        return {"total": self.total, "t": self.t}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward, Tally])
@pytest.mark.parametrize("steps", [0, 5, 230])
def test_a_restored_wrapper_has_the_same_future(wrapper, steps):
    original, copy = restored(lambda: wrapper(wrapper(gym.make("Pendulum-v1"))), steps)
    actions = [original.action_space.sample() for _ in range(250)]
    assert copy.restore_problem is None and play(copy, actions) == play(original, actions)


def trained(wrapper, steps):
    env = wrapper(toy_envs.Counter(length=3))
    env.reset(seed=0)
    play(env, [0] * steps)
    frozen = freeze(wrapper(toy_envs.Counter(length=3)), StatefulWrappers(env).save())
    frozen.reset(seed=1)
    return frozen


def test_a_frozen_normaliser_keeps_the_statistics_of_training():
    seen = np.array([0, 1, 2, 3] * 5 + [0])
    observations = [obs[0] for obs, _ in play(trained(NormalizeObservation, 15), [0] * 6)]
    assert observations == pytest.approx((np.array([1, 2, 3] * 2) - seen.mean()) / seen.std(), abs=1e-3)


@pytest.mark.parametrize("steps", [6, 7])
def test_what_outlasts_an_episode_is_frozen_and_what_a_reset_clears_goes_on(steps):
    rewards = [reward for _, reward in play(trained(Tally, steps), [0] * 6)]
    assert rewards == [steps, steps + 0.1, steps + 0.2] * 2


def test_a_state_that_cannot_be_saved_is_named():
    env = Tally(toy_envs.Counter())
    env.t = iter(range(3))
    with pytest.raises(BadInput, match=r"state_dict of Tally.*range_iterator"):
        StatefulWrappers(env).save()


@pytest.mark.parametrize(
    ("maker", "limit"),
    [
        (EnvMaker("CartPole-v1", {}), 500),
        (EnvMaker("CartPole-v1", {"max_episode_steps": 7000}, vectorization="async"), 7000),
        (EnvMaker("CartPole-v1", {"max_episode_steps": 7000}, vectorization="native"), 7000),
        (EnvMaker(lambda: gym.make_vec("Pendulum-v1", 2), {}), 200),
        (EnvMaker(toy_envs.Counter, {}, [lambda env: TimeLimit(env, 9)]), 9),
        (EnvMaker(toy_envs.Counter, {}), None),
    ],
)
def test_a_declared_time_limit_is_found(maker, limit):
    envs = maker.vector(1)
    assert time_limit(envs) == limit
    envs.close()
