"""Units and dtypes change nothing but rounding, or get a message."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import example, given
from hypothesis import strategies as st

from lit_ppo.networks.heads import describe_wide_bounds
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.scales import describe_reward_scale
from lit_ppo.support.errors import BadInput
from tests.helpers import make_policy
from tests.slipping_envs import Task, make_envs, roll, warnings_given


def network_input(space, obs, normalize=True):
    inputs, obs = Inputs({"obs": space}, "auto", normalize), {"obs": obs}
    inputs.observe(obs, torch.ones(obs["obs"].shape[:2], dtype=bool))
    inputs.refresh()
    return inputs(obs)["obs"]


@given(
    scale=st.integers(-12, 21).map(lambda power: 10.0**power),
    offset=st.sampled_from([0, 1, -1e3, 1e9]),
    dtype=st.sampled_from(["float16", "float32", "float64", "int32", "int64"]),
)
@example(scale=1e-6, offset=0, dtype="float32")
@example(scale=1e12, offset=0, dtype="float32")
@example(scale=1, offset=1e9, dtype="float64")
def test_units_and_dtypes_change_only_the_rounding_of_the_networks_input_or_get_a_message(scale, offset, dtype):
    space = Box(-np.inf, np.inf, (1,), dtype)
    with warnings_given() as texts:
        try:
            segment = roll(make_envs("sync", partial(Task, space, lambda number: [offset + scale * number])), 16)
        except BadInput as error:
            assert f"dtype {dtype}" in str(error)
            return
        found = network_input(space, segment.step.obs["obs"]).flatten()
    numbers = 2 * segment.reward.flatten()
    is_right = torch.allclose(found, (numbers - numbers.mean()) / numbers.std(correction=0), atol=0.1)
    # Changes that the space's own dtype cannot show, beside an ordinary offset, look like a constant entry.
    looks_constant = dtype[0] == "f" and abs(offset) < 1e6 and scale < 4 * abs(offset) * np.finfo(dtype).eps
    assert is_right or looks_constant or any("data.env" in text for text in texts)
    if dtype == "float64" and offset == 0 and 1e-3 <= scale <= 1e15:
        assert is_right and not texts


@pytest.mark.parametrize(
    ("space", "scale", "normalize", "advice"),
    [
        (Box(0, 255, (36, 36, 1)), 1, True, "Correct the bounds"),
        (Box(0, 1, (36, 36, 1)), 255, True, "Correct the bounds"),
        (Box(0, 255, (36, 36, 1)), 255, True, None),
        (Box(0, 1, (2,)), 1e6, False, "model.normalize_observations"),
        (Box(0, 1, (2,)), 1e-6, False, "model.normalize_observations"),
        (Box(0, 1, (2,)), 1, False, None),
        (Box(0, 1, (2,)), torch.tensor([1, 1e-6]), True, "too little to standardise"),
        (Box(0, 1, (3,)), torch.tensor([1, 0, 1e-17]), True, None),  # a constant, and a simulator's rounding noise
    ],
)
def test_an_observation_of_a_useless_size_is_warned_of(space, scale, normalize, advice):
    with warnings_given() as texts:
        network_input(space, torch.rand(4, 2, *space.shape) * scale, normalize)
    assert [advice in text for text in texts] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("low", "high", "normalize_rewards", "normalize_values", "advice"),
    [
        (0, 1e-6, True, True, "too small"),
        (-1e20, 0, False, True, "too large"),
        (0, 2e-4, False, True, "data.normalize_rewards"),
        (0, 1e6, False, False, "model.normalize_values"),
        (1000, 1001, False, True, "offset"),
        (0, 2e-4, True, True, None),
        (0, 1e12, False, True, None),
        (1, 1, False, False, None),
    ],
)
def test_rewards_of_a_useless_size_are_described(low, high, normalize_rewards, normalize_values, advice):
    text = describe_reward_scale(low, high, normalize_rewards, normalize_values)
    assert advice in text if advice else text is None


def policy_for(action_space, **network):
    return make_policy(SimpleNamespace(observation_space=Discrete(1), action_space=action_space), **network)


@pytest.mark.parametrize(
    ("low", "high", "warns", "actions"),
    [
        (-100, 100, True, [-3, 0, 3]),
        (-1e10, 1e10, True, [-3, 0, 3]),
        (0, 1e10, True, [0, 3, 6]),
        (-100, -1, True, [-7, -4, -1]),
        (-1, 100, True, [-1, 2, 5]),
        (-5, 1e10, True, [-3, 0, 3]),
        (-np.inf, np.inf, False, [-3, 0, 3]),
        (-2, 2, False, [-2, 0, 2]),
        (100, 200, False, [100, 150, 200]),
    ],
)
def test_only_wide_bounds_are_warned_of_and_follow_the_action_scale(low, high, warns, actions):
    space, sample = Dict(kind=Discrete(2), push=Box(low, high, (1,))), torch.tensor([[-1.0], [0], [1]])
    text = describe_wide_bounds(plain := policy_for(space))
    assert ("'push' has the bounds" in text and "model.network.action_scale" in text) if warns else text is None
    if np.isfinite(high):
        assert plain.heads["push"].to_env(sample)[1] == np.float32((low + high) / 2)
    scaled = policy_for(space, action_scale=3)
    assert scaled.heads["push"].to_env(sample).flatten().tolist() == actions and not describe_wide_bounds(scaled)
