import math

import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo import Roller
from lit_ppo.features.imitation.ranked import RankedBuffer
from lit_ppo.runs.settings import ReplayConfig
from tests import toy_envs
from tests.helpers import attach, make_policy, plan_of


class Scripted(toy_envs.Counter):
    """Episode i shows 10 i and then 10 i + each number of its path, and pays its reward at the end."""

    observation_space = Discrete(200)

    def __init__(self, episodes=()):
        super().__init__()
        self.episodes = [*episodes, ([0], 0)]

    def observe(self):
        path, self.pays = self.episodes[self.episode]
        self.length = len(path)
        return torch.tensor(10 * self.episode + [0, *path][self.t]).numpy()

    def reward(self, action):
        return self.pays * (self.t == self.length - 1)


def empty(capacity):
    config = ReplayConfig(capacity, min_size=1, admit="ranked")
    return attach(RankedBuffer(config, plan_of(gamma=1.0)), "replay", make_policy(Scripted))


def filled(episodes, capacity, steps=1):
    buffer = empty(capacity)
    roller = Roller(toy_envs.vector(AutoresetMode.DISABLED, 1, Scripted, episodes=episodes), buffer.policy.act)
    left = sum(len(path) for path, _ in episodes)
    while left:
        buffer.add(roller.roll(taken := min(steps, left)))
        left -= taken
    return buffer


def held(buffer):
    """Return each stored step's episode."""
    return sorted((buffer.replay.steps["obs"]["obs"] // 10).tolist())


def test_an_episodes_novelty_equals_a_worked_example():
    # Two of four observations are new. 1 is visited three times, and 2 once.
    novelty = filled([([1, 1, 2, 1], 0)], capacity=9, steps=4).replay.steps["novelty"]
    assert novelty.tolist() == pytest.approx([0.1 * 2 / 4 + 0.001 * (3 / math.sqrt(3) + 1) / 4] * 4)


def test_before_any_reward_the_episodes_with_the_most_distinct_observations_stay_and_are_imitated():
    buffer = filled([([1, 1, 1], 0), ([1, 2, 3], 0), ([0, 0, 0], 0), ([1, 2, 1], 0), ([1, 0, 1], 0)], capacity=6)
    assert held(buffer) == [1, 1, 1, 3, 3, 3]
    assert next(buffer.batches(None, torch.Generator())).min_advantage == 1


@pytest.mark.parametrize("reward", [1e-4, 1, 1e4])
def test_a_success_outranks_any_novelty_whatever_the_rewards_scale(reward):
    assert held(filled([([1, 2], 0), ([0, 0], reward), ([1, 2], 0)], capacity=2)) == [1, 1]


@given(
    st.permutations(range(1, 8)),
    st.lists(st.integers(1, 4), min_size=7, max_size=7),
    st.integers(1, 20),
    st.integers(1, 9),
)
def test_it_holds_the_best_steps_of_all_that_were_played(rewards, lengths, capacity, steps):
    episodes = [(list(range(1, length + 1)), reward) for length, reward in zip(lengths, rewards, strict=True)]
    ranked = [index for index in sorted(range(7), key=lambda index: -rewards[index]) for _ in range(lengths[index])]
    buffer = filled(episodes, capacity, steps)
    assert held(buffer) == sorted(ranked[:capacity])
    stored = buffer.replay.steps
    assert stored["returns"].tolist() == [rewards[index] for index in stored["obs"]["obs"] // 10]

    (smaller := empty(capacity // 2 + 1)).set_extra_state(buffer.get_extra_state())
    assert held(smaller) == sorted(ranked[: capacity // 2 + 1])
