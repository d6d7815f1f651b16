import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from lit_ppo import PPO
from lit_ppo.core.types import Step
from tests import toy_envs
from tests.helpers import TINY, fit, make_policy, train


def policy_for(shape, dtype=np.uint8, **network):
    torch.manual_seed(0)
    return make_policy(toy_envs.Drifting(Box(0, 255, shape, dtype), Discrete(2)), **network)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 64, 64), "uint8"), ((64, 64, 3), "uint8"), ((7, 7, 3), "uint8"), ((4,) * 2, "float64")]
)
def test_images_grids_and_tables_are_learnt_from(shape, dtype):
    sizes = {"rollout_steps": 8, "passes": 2, "num_minibatches": 2, "total_steps": 1280}
    model = PPO(network={"shared": True})
    trainer = train(model, env=toy_envs.BrightSide, env_kwargs={"shape": shape, "dtype": dtype}, **sizes)
    assert trainer.callback_metrics["episode/return"] > 0.8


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
def test_the_layout_is_printed_and_can_be_set(shape, layout, summary, capsys):
    env = f"--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape '{list(shape)}' --data.rollout_steps 1"
    fit(f"{TINY} {env} --model.network.image_layout {layout} --data.total_steps 1")
    assert f"obs: {summary} -> MLP [8]\n" in capsys.readouterr().out


@pytest.mark.parametrize("side", [5, 40])
def test_both_layouts_of_a_picture_give_the_same_outputs(side):
    pictures, active = torch.randint(256, (6, 3, side, side + 1), dtype=torch.uint8), torch.ones(6, dtype=bool)
    values = []
    for obs in (pictures, pictures.movedim(1, -1).contiguous()):
        policy = policy_for(obs.shape[1:])
        policy.inputs.observe({"obs": obs}, active)
        policy.inputs.refresh()
        values.append(policy(Step({"obs": obs}, active, active), None)[1])
    torch.testing.assert_close(*values, atol=1e-4, rtol=0)


def test_an_image_is_scaled_from_its_bounds_and_has_no_statistics():
    low, high = (np.broadcast_to(np.float32(bound), (40, 40, 2)) for bound in ([0, -100], [255, 300]))
    inputs = make_policy(toy_envs.Drifting(Box(low, high), Discrete(2))).inputs
    scaled = inputs({"obs": torch.full((1, 40, 40, 2), 51)})["obs"]
    assert scaled[0, 3, 4].tolist() == pytest.approx([51 / 255, 151 / 400])
    assert not inputs.state_dict()
