from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from lit_ppo.networks.layers import mlp


def gradients(layers, x, direction):
    """Of the output, and of a penalty on the input's gradient."""
    x = x.clone().requires_grad_()
    output, weights = layers(x), list(layers.parameters())
    first = torch.autograd.grad(output, [x, *weights], direction, retain_graph=True)
    (slope,) = torch.autograd.grad(output, x, direction, create_graph=True)
    return output, first, torch.autograd.grad(slope.square().sum() * len(x), weights)


@pytest.mark.parametrize("rows", [8, 2048])
@pytest.mark.parametrize("sizes", [[4, 64, 64], [20, 32], [4, 16, 48, 32]])
def test_outputs_and_both_orders_of_gradient_agree_with_float64(rows, sizes):
    torch.manual_seed(0)
    layers = mlp(sizes, "tanh", layer_norm=False)
    for layer in list(layers)[::2]:
        nn.init.normal_(layer.bias)
    x, direction = torch.randn(rows, sizes[0]) * torch.logspace(-3, 2, rows)[:, None], torch.randn(rows, sizes[-1])
    found = gradients(layers, x, direction / rows)
    expected = gradients(nn.Sequential(*deepcopy(layers)).double(), x.double(), direction.double() / rows)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3, check_dtype=False)


def test_hooks_other_layers_and_transforms_work():
    layers, x = mlp([4, 8, 8], "tanh", layer_norm=False), torch.randn(256, 4)
    torch.testing.assert_close(torch.func.vmap(layers)(x[None])[0], layers(x))
    with layers[2].register_forward_hook(lambda layer, given, output: output * 0):
        assert not layers(x).any()
    torch.testing.assert_close(make_fx(layers)(x)(2 * x), layers(2 * x))
    layers[0].bias = None
    assert torch.autograd.grad(layers(x).sum(), layers[0].weight)[0].any()
    layers[0].bias, layers[3] = nn.Parameter(torch.ones(8)), nn.ReLU()
    torch.testing.assert_close(layers(x), layers[2](layers[0](x).tanh()).relu())
