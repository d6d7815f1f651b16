import pytest
import torch
from gymnasium.vector import AutoresetMode

from lit_ppo import Roller
from lit_ppo.features.imitation.sil_buffer import SILBuffer
from lit_ppo.runs.settings import ReplayConfig
from tests import toy_envs
from tests.helpers import attach, make_policy, plan_of


def gathered(envs, rollouts, steps, slope=0.0, gamma=0.5, sign_rewards=False, policy=None, **config):
    """The critic outputs `slope` x the observation."""
    policy = policy or make_policy(toy_envs.Counter, hidden_sizes=[])
    policy.value_head.weight.data.fill_(slope)
    buffer = SILBuffer(ReplayConfig(min_size=1, **config), plan_of(gamma=gamma, sign_rewards=sign_rewards))
    attach(buffer, "replay", policy)
    roller = Roller(envs, policy.act)
    for _ in range(rollouts):
        buffer.add(roller.roll(steps))
    return buffer


def stored(buffer):
    steps = buffer.replay.steps
    return list(zip(steps["obs"]["obs"].flatten().tolist(), steps["returns"].tolist(), strict=True))


def one(env=toy_envs.Counter, mode=AutoresetMode.DISABLED, **kwargs):
    return toy_envs.vector(mode, 1, env, **kwargs)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("truncate", "returns"), [(False, [2.75, 3.5, 3]), (True, [3.5, 5, 6])])
def test_an_episode_that_spans_rollouts_gets_its_returns_when_it_ends(mode, truncate, returns):
    assert not gathered(one(mode=mode), rollouts=1, steps=2).replay
    buffer = gathered(toy_envs.vector(mode, truncate=truncate), rollouts=4, steps=2, slope=2)
    assert stored(buffer) == list(enumerate(returns)) * 4  # rewards 1, 2, 3; the last observation is worth 6
    assert buffer.replay.steps["first"].tolist() == [True, False, False] * 4
    assert buffer.metrics() == {"sil/stored_steps": 12, "sil/stored_episodes": 4, "sil/best_return": 6}


@pytest.mark.parametrize(("pays", "kept"), [([-1, 0, -2], [-1, -2]), ([-1, 3, -2, 0, 1], [-1, 3, 1])])
def test_by_default_a_task_with_no_positive_reward_so_far_is_imitated_too(pays, kept):
    class Paying(toy_envs.Counter):
        def reward(self, action):
            return float(pays[self.episode])

    assert [value for _, value in stored(gathered(one(Paying, length=1), len(pays), 1))] == kept


def test_an_episode_longer_than_the_ring_keeps_its_last_steps():
    class PaysFirst(toy_envs.Counter):
        def reward(self, action):
            return -1.0 if self.t else 100.0

    buffer = gathered(one(PaysFirst, length=20), rollouts=5, steps=4, capacity=3)
    assert stored(buffer) == [(17, -1.75), (18, -1.5), (19, -1)]
    assert buffer.metrics()["sil/best_return"] == 81  # the reward that admits it was no longer held


def test_an_episode_that_began_before_the_replay_is_stored_but_has_no_score():
    class Falling(toy_envs.Counter):
        def reward(self, action):
            return [-9.0, 1, 2][self.t]

    buffer = gathered(envs := one(Falling), rollouts=0, steps=0)
    roller = Roller(envs, buffer.policy.act)
    roller.roll(1)
    buffer.add(roller.roll(5))
    assert stored(buffer) == [(1, 2), (2, 2), (0, -8), (1, 2), (2, 2)]
    assert buffer.metrics() == {"sil/stored_steps": 5, "sil/stored_episodes": 1, "sil/best_return": -6}


def test_an_endless_episode_takes_bounded_memory():
    buffer = gathered(toy_envs.vector(AutoresetMode.DISABLED, length=10**9), rollouts=9, steps=5, capacity=7)
    assert len(buffer.get_extra_state()["held"]["stream"]) == 2 * 7


def test_steps_near_a_time_limit_are_not_given_inflated_returns():
    envs = one(toy_envs.Constant, truncate=True, pays=-1.0)
    buffer = gathered(envs, rollouts=1, steps=5, slope=-10, gamma=0.9, admit="all")  # -1 for ever is worth -10
    assert buffer.replay.steps["returns"].tolist() == pytest.approx([-10] * 5)


@pytest.mark.parametrize(("admit", "expected"), [("positive", [1, 1]), ("all", [0, 0, 1, 1, 2, 2])])
def test_positive_admits_episodes_with_a_positive_reward_whatever_their_sum(admit, expected):
    class ByEpisode(toy_envs.Counter):
        def observe(self):
            return self.episode

        def reward(self, action):
            return [(0, 0), (1, -5), (-1, 0), (1, 1)][self.episode][self.t]

    assert [obs for obs, _ in stored(gathered(one(ByEpisode, length=2), 7, 1, admit=admit))] == expected


def test_signs_count_for_the_returns_but_not_for_the_logged_score():
    buffer = gathered(one(), rollouts=1, steps=3, sign_rewards=True)
    assert stored(buffer) == [(0, 1.75), (1, 1.5), (2, 1)] and buffer.metrics()["sil/best_return"] == 6


def test_returns_are_stored_raw_and_drawn_in_todays_units():
    policy = make_policy(toy_envs.Counter, hidden_sizes=[])
    policy.value_normalizer.mean += 1
    policy.reward_normalizer.std *= 2
    buffer = gathered(one(length=1, truncate=True), 1, 1, slope=3, policy=policy)
    assert stored(buffer) == [(0, 1 + 0.5 * (3 + 1) * 2)]
    policy.reward_normalizer.std *= 5
    policy.value_normalizer.std *= 0.25
    assert next(buffer.batches(None, torch.Generator())).returns.item() == (5 / 10 - 1) / 0.25
