import pytest
from gymnasium.vector import AutoresetMode

from lit_ppo.envs.make import EnvMaker
from lit_ppo.networks.policy import Rules
from lit_ppo.rollout.evaluation import Referee, envs_needed, score_episodes
from tests import toy_envs
from tests.helpers import make_policy


def returns(env, envs, kwargs=None, seed=0, deterministic=True):
    policy, seeds = make_policy(toy_envs.Sign), range(100 * seed, 100 * seed + 10)
    made = EnvMaker(env, kwargs or {}).vector(envs_needed(len(seeds), envs, ranks=1))
    scores = score_episodes(Referee(policy, Rules(deterministic, max_steps=1000)), made, seeds)
    return [score.stats["return"] for score in scores]


@pytest.mark.parametrize("envs", [1, 2, 3, 4, 10, 16])
def test_short_episodes_are_not_favoured(envs):
    assert sorted(returns(toy_envs.LengthBySeed, envs)) == [1] * 5 + [100] * 5


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_short_episodes_are_not_favoured_in_a_users_vector_env_of_a_fixed_size(mode):
    assert sum(returns(lambda: toy_envs.vector(mode, 4, toy_envs.LengthBySeed), 8)) / 10 == 50.5


@pytest.mark.parametrize("envs", [4, 10])
def test_an_env_is_not_stepped_beyond_its_episode(envs):
    steps = []

    class Counting(toy_envs.LengthBySeed):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    returns(Counting, envs)
    assert len(steps) == 5 * 1 + 5 * 100


def test_episodes_differ_but_are_the_same_ones_however_many_envs_run_them():
    class Lottery(toy_envs.Counter):
        def reward(self, action):
            return self.np_random.random()

    alone = returns(Lottery, 1)
    assert alone == returns(Lottery, 4) != returns(Lottery, 4, seed=1) and len(set(alone)) == 10


def test_actions_are_greedy_unless_asked():
    class PaysTheAction(toy_envs.Constant):
        def reward(self, action):
            return float(action)

    assert set(returns(PaysTheAction, 4, {"length": 100})) in ({0}, {100})
    assert all(30 < total < 70 for total in returns(PaysTheAction, 4, {"length": 100}, deterministic=False))
