"""Units, offsets and wild values leave what is learnt about the same."""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from lit_ppo import PPO, BadInput, RewardSignal, Step
from tests.helpers import train

SIZES = {"num_envs": 4, "rollout_steps": 32, "total_steps": 2048, "passes": 4, "num_minibatches": 2}
NUMBERS = np.linspace(0.3, 1, 8)
POWERS = st.integers(-20, 20).map(lambda power: 10.0**power)
WILD = st.tuples(st.integers(1, 150), st.sampled_from([1e6, -1e6, 1e15]))  # the step in each env, and the size


class Sign(gym.Env):
    """Pays for naming the sign of a number, four times."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Discrete(2)

    def __init__(self, scale=1, offset=0, pay=1, wild_obs=(0, 0), wild_pay=(0, 0)):
        self.scale, self.offset, self.pay, self.wild_obs, self.wild_pay = scale, offset, pay, wild_obs, wild_pay
        self.steps = 0

    def show(self, number):
        return np.array([self.scale * (self.offset + number)])

    def draw(self):
        self.number = self.np_random.choice([-1, 1]) * self.np_random.choice(NUMBERS)
        return self.show(self.wild_obs[1] if self.steps and self.steps == self.wild_obs[0] else self.number)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        self.steps += 1
        reward = self.wild_pay[1] if self.steps == self.wild_pay[0] else float(action == (self.number > 0))
        return self.draw(), self.pay * reward, self.steps % 4 == 0, False, {}


def learnt(model=None, data=None, **units):
    """Return the policy's chance of the right answer, and the model."""
    torch.manual_seed(0)
    model = PPO(learning_rate=0.01, network={"hidden_sizes": [16]}, **model or {})
    train(model, env=Sign, env_kwargs=units, **SIZES | (data or {}))
    numbers = np.array([*NUMBERS, *-NUMBERS])
    everywhere = torch.ones(len(numbers), dtype=bool)
    step = Step({"obs": torch.from_numpy(Sign(**units).show(numbers).T)}, everywhere, everywhere)
    log_prob = model.policy(step, None).distribution.log_prob({"action": torch.from_numpy(numbers > 0).long()})
    return log_prob.exp().mean().item(), model


@cache
def in_plain_units():
    chance, model = learnt()
    assert chance > 0.9
    return chance, model.agent().value([0.5])


@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])
@given(scale=POWERS, offset=st.sampled_from([0, -7, 1e9]), pay=POWERS, wild_obs=WILD, wild_pay=WILD)
@example(scale=1e-9, offset=0, pay=1e-9, wild_obs=(5, 1e15), wild_pay=(5, -1e6))
def test_units_and_a_wild_observation_and_reward_leave_the_policy_and_the_values_about_the_same(**units):
    (chance, model), (usual_chance, usual_value) = learnt(**units), in_plain_units()
    assert chance > usual_chance - 0.1
    assert model.agent().value(Sign(**units).show(0.5)) / units["pay"] == pytest.approx(usual_value, rel=0.5)


@pytest.mark.parametrize("pay", [2.0**-60, 2.0**60])
def test_the_rewards_unit_changes_no_weight(pay):
    torch.testing.assert_close(*(list(learnt(pay=each)[1].parameters()) for each in (1, pay)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("when", [5, 70])
@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({}, {"normalize_rewards": True}),
        ({"ewma": {"advantage_decay": 0.9}}, {}),
        ({}, {"replay": {"updates": 1}}),
        ({"signals": {"count": {"relative_weight": 0.1}}}, {}),
    ],
    ids=["scaled rewards", "ewma", "replay", "count"],
)
def test_each_feature_outlives_wild_values_in_tiny_units(model, data, when):
    chance, trained = learnt(model, data, scale=1e-9, pay=1e-9, wild_obs=(when, 1e9), wild_pay=(when, 1e9))
    assert chance > 0.85
    if "replay" in data:  # four rewards of 1e-9, discounted
        replay = trained.trainer.datamodule.collector.plugins["replay"]
        assert replay.largest_return.value == pytest.approx(3.94e-9, rel=0.01, abs=0)


def test_a_signals_value_outlives_a_wild_reward():
    class Echo(RewardSignal):
        value_head, weight = True, 0.0

        def reward(self, segment):
            return 1e-9 * segment.reward

    policy = learnt({"signals": {"echo": Echo}}, wild_pay=(5, 1e9))[1].policy
    assert policy.signal_normalizers["echo"].std == pytest.approx(1e-9 * policy.value_normalizer.std, rel=0.5, abs=0)


def test_a_rare_large_reward_still_outweighs_a_small_sure_one():
    class Lottery(gym.Env):
        observation_space, action_space = Discrete(1), Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return 0, {}

        def step(self, action):
            return 0, 1e4 * (self.np_random.random() < 0.008) if action else 1.0, True, False, {}

    train(model := PPO(network={"hidden_sizes": []}), env=Lottery, num_envs=8, total_steps=10_240, passes=2)
    assert model.agent().act(0) == 1


@pytest.mark.parametrize("offset", [100, -1e4])
def test_an_offset_that_only_drowns_the_rewards_is_refused(offset):
    def add(env):
        return gym.wrappers.TransformReward(env, lambda reward: reward + offset)

    with pytest.raises(BadInput, match="every episode terminates after 4 steps"):
        learnt(data={"wrappers": [add]})
    learnt(data={"wrappers": [add, lambda env: gym.wrappers.TimeLimit(env, 3)], "total_steps": 1})


@pytest.mark.parametrize(
    ("key", "units"),
    [
        ("normalize_observations", {"scale": 1e-9}),
        ("normalize_observations", {"offset": 1e7}),
        ("normalize_values", {"pay": 1e-6}),
        ("normalize_values", {"pay": 1e6}),
    ],
)
def test_hopeless_units_are_refused_where_their_normalisation_is_off(key, units):
    with pytest.raises(BadInput, match=f"Set model.{key} to true"):
        learnt({key: False}, **units)
