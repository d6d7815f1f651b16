"""Units and dtypes change nothing but rounding."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import assume, example, given
from hypothesis import strategies as st

from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.normalizers import ReturnNormalizer


def observed(space, *rollouts):
    inputs = Inputs({"obs": space}, "auto", normalize=True)
    for obs in rollouts:
        inputs.observe({"obs": obs}, torch.ones(len(obs), dtype=bool))
        inputs.refresh()
    return inputs


@given(
    scale=st.integers(-280, 280).map(lambda power: 10.0**power) | st.integers(-30, 30).map(lambda power: 10.0**power),
    steps_from_zero=st.sampled_from([0, 1, -1e3, 1e5, 1e12]),
    dtype=st.sampled_from(["float16", "float32", "float64", "int32", "int64"]),
)
@example(scale=1e-9, steps_from_zero=0, dtype="float32")
@example(scale=1e37, steps_from_zero=0, dtype="float32")
@example(scale=1, steps_from_zero=1e12, dtype="float64")
@example(scale=1, steps_from_zero=1e9, dtype="int32")
@example(scale=1, steps_from_zero=1e15, dtype="int64")
def test_any_scale_and_offset_that_the_dtype_holds_give_the_same_input(scale, steps_from_zero, dtype):
    numbers = np.array([0.0, 1, 1, 2, 5, 9])
    with np.errstate(all="ignore"):
        obs = (scale * (steps_from_zero + numbers)).astype(dtype)
        assume(np.allclose(obs.astype(float) / scale - steps_from_zero, numbers, atol=0.02, rtol=0))
    obs = torch.from_numpy(obs)[:, None]
    found = observed(Box(-np.inf, np.inf, (1,), dtype), obs)({"obs": obs})["obs"]
    assert found.dtype == torch.float32
    assert found.flatten().tolist() == pytest.approx((numbers - numbers.mean()) / numbers.std(), abs=0.05)


def test_a_number_that_has_been_constant_is_0_and_its_first_change_is_moderate():
    inputs = observed(Box(-np.inf, np.inf, (2,)), torch.tensor([[0.0, 4e6]] * 5))
    assert inputs({"obs": torch.tensor([[0, 4e6], [1, 2e6]])})["obs"].tolist() == [[0, 0], [1, -0.5]]


def images(*pixels, dtype=torch.float32):
    return torch.tensor(pixels, dtype=dtype)[:, None, None, None].expand(-1, 36, 36, 1)


@pytest.mark.parametrize(
    ("space", "pixels", "scaled"),
    [
        (Box(0, 255, (36, 36, 1), np.uint8), (0, 0, 1, 1), [0, 0, 1, 1]),  # a mask
        (Box(0, 1, (36, 36, 1)), (0, 0, 255, 255), [0, 0, 1, 1]),
        (Box(-1, 1, (36, 36, 1)), (2e-9, 2e-9, 6e-9, 6e-9), [0, 0, 1, 1]),
        (Box(0, 255, (36, 36, 1), np.uint8), (0, 0, 51, 51), [0, 0, 0.2, 0.2]),  # only dark
        (Box(0, 255, (36, 36, 1), np.uint8), (51, 51, 51, 51), [0.2] * 4),
        (Box(0, 1, (36, 36, 1)), (0, 0, 0.5, 0.5, 1e6), [0, 0, 0.5, 0.5, 1e6]),  # one wild image changes no other
    ],
)
def test_an_image_goes_by_its_bounds_unless_its_pixels_are_far_from_them(space, pixels, scaled):
    obs = images(*pixels, dtype=getattr(torch, space.dtype.name))
    (loaded := observed(space)).load_state_dict((inputs := observed(space, obs)).state_dict())
    for each in (inputs, loaded):
        assert each({"obs": obs})["obs"][:, 0, 0, 0].tolist() == pytest.approx(scaled, abs=1e-6)


def test_an_image_that_was_dark_at_first_is_followed_as_it_brightens():
    inputs = observed(Box(0, 255, (36, 36, 1)), images(0, 0, 1, 1), images(0, 0, 200, 200))
    assert inputs({"obs": images(100)})["obs"].unique().tolist() == [0.5]


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_returns_take_their_unit_from_the_first_rewards_however_late_those_come(unit):
    normalizer = ReturnNormalizer()
    normalizer.observe_rewards(torch.zeros(8))
    normalizer.observe(torch.tensor([0.0, 1.0]))  # the critic's noise
    normalizer.refresh()
    normalizer.observe_rewards(unit * torch.tensor([0, 0, 3.0, -3.0]))
    assert normalizer.inverse(torch.tensor([-1.0, 1.0])).tolist() == pytest.approx([0, 3 * unit], rel=1e-5, abs=0)
