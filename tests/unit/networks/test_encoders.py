import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from torch import nn

from lit_ppo.networks.encoders import OneHot
from tests import toy_envs
from tests.helpers import make_policy


def test_each_part_of_a_multi_discrete_is_one_hot():
    encoded = OneHot(MultiDiscrete([2, 3], start=[5, -1]))(torch.tensor([[5, 1], [6, -1]]))
    assert encoded.tolist() == [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]


def test_layer_norm_standardises_what_goes_into_each_activation():
    policy, seen = make_policy(toy_envs.Counter, layer_norm=True), []
    for layer in policy.actor.layers:
        if isinstance(layer, nn.SiLU):
            layer.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].std(correction=0).item()))
    policy.actor.layers(torch.tensor([[50.0]]))
    assert seen == pytest.approx([1, 1], abs=1e-3)
