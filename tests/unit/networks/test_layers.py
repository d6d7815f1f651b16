from copy import deepcopy

import pytest
import torch
from torch import nn

from lit_ppo.networks import layers


def assert_same_function(ours, reference, x):
    found = []
    for layer in (ours, reference):
        output = layer(x.requires_grad_())
        slopes = torch.linspace(-1, 1, output.numel()).view_as(output)
        found.append((output, torch.autograd.grad(output, [x, *layer.parameters()], slopes)))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "is_convolved"), [((1, 512, 96), True), ((8, 64, 96), True), ((1, 513, 96), False), ((16, 96), False)]
)
def test_a_linear_layer_equals_torchs_whichever_kernel_it_takes(shape, is_convolved, monkeypatch):
    monkeypatch.setattr(layers, "HAS_FASTER_CONVOLUTIONS", True)
    reference, ours = nn.Linear(96, 128), layers.Linear(96, 128)
    ours.load_state_dict(deepcopy(reference.state_dict()))
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))  # which is not contiguous
    with torch.profiler.profile() as profile:
        assert_same_function(ours, reference, x)
    assert any("conv" in event.name for event in profile.events()) == is_convolved


@pytest.mark.parametrize("sizes", [(4, 64), (64, 2)])
def test_a_linear_layer_equals_torchs_while_it_is_compiled(sizes, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    reference, ours = nn.Linear(*sizes), layers.Linear(*sizes)
    ours.load_state_dict(deepcopy(reference.state_dict()))
    x = torch.randn(3, 5, sizes[0])
    assert_same_function(ours, reference, x)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), reference(x))


def test_elu_equals_torchs_and_leaves_its_input_alone():
    assert_same_function(layers.ELU(), nn.ELU(), torch.linspace(-20, 20, 81))
