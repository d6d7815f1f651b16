import pytest
import torch

from lit_ppo.networks.layers import mlp


@pytest.mark.parametrize("rows", [8, 2048])
def test_the_shortcuts_for_large_batches_change_no_output_or_gradient(rows):
    layers, x = mlp([4, 64, 64], "tanh", layer_norm=False), torch.randn(rows, 4) * torch.logspace(-3, 3, rows)[:, None]
    weights = [weight.detach().double().requires_grad_() for weight in layers.parameters()]
    expected = ((x.double() @ weights[0].T + weights[1]).tanh() @ weights[2].T + weights[3]).tanh()
    output, direction = layers(x), torch.randn(rows, 64) / rows
    torch.testing.assert_close(output, expected.float(), atol=1e-4, rtol=0)
    gradients = torch.autograd.grad(output, list(layers.parameters()), direction)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected, weights, direction.double()), atol=1e-4, rtol=1e-3, check_dtype=False
    )
