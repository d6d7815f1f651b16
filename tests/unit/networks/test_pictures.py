import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from lit_ppo.types import Step
from tests import toy_envs
from tests.helpers import make_policy


def policy_for(shape, dtype=np.uint8, **network):
    torch.manual_seed(0)
    return make_policy(toy_envs.Drifting(Box(0, 255, shape, dtype), Discrete(2)), **network)


@pytest.mark.parametrize(
    ("shape", "layout", "summary"),
    [
        ((3, 64, 48), "auto", "64 x 48 image with 3 channels (channels_first), Nature CNN"),
        ((64, 48, 3), "auto", "64 x 48 image with 3 channels (channels_last), Nature CNN"),
        ((84, 84), "auto", "84 x 84 image with 1 channel (channels_first), Nature CNN"),
        ((4, 40, 40, 3), "auto", "40 x 40 image with 12 channels (channels_last), Nature CNN"),
        ((7, 7, 3), "auto", "7 x 7 grid with 3 channels (channels_last), small CNN"),
        ((8, 8, 111), "auto", "8 x 8 grid with 111 channels (channels_last), small CNN"),
        ((7, 7, 3), "channels_first", "7 x 3 grid with 7 channels (channels_first), small CNN"),
        ((7, 7, 3), "flat", "147 numbers"),
        ((4, 5), "auto", "20 numbers"),
    ],
)
def test_the_layout_is_detected_and_can_be_set(shape, layout, summary):
    assert policy_for(shape, image_layout=layout, hidden_sizes=[8]).summary().endswith(f"obs: {summary} -> MLP [8]")


@pytest.mark.parametrize("side", [5, 40])
def test_both_layouts_of_a_picture_give_the_same_outputs(side):
    pictures, active = torch.randint(256, (6, 3, side, side + 1), dtype=torch.uint8), torch.ones(6, dtype=bool)
    values = []
    for obs in (pictures, pictures.movedim(1, -1).contiguous()):
        policy = policy_for(obs.shape[1:])
        policy.inputs.observe({"obs": obs}, active)
        policy.inputs.refresh()
        values.append(policy(Step({"obs": obs}, active, active), None).value)
    torch.testing.assert_close(*values, atol=1e-4, rtol=0)


def test_an_image_is_scaled_from_its_bounds():
    low, high = (np.broadcast_to(np.float32(bound), (40, 40, 2)) for bound in ([0, -100], [255, 300]))
    inputs = make_policy(toy_envs.Drifting(Box(low, high), Discrete(2))).inputs
    scaled = inputs({"obs": torch.full((1, 40, 40, 2), 51)})["obs"]
    assert scaled[0, 3, 4].tolist() == pytest.approx([51 / 255, 151 / 400])
