"""Muon, against its formula on the singular values, and against torch's own."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lit_ppo import BadInput
from lit_ppo.algorithms.optim import make_optimizers
from lit_ppo.features.muon import Muon


def slowly_orthogonalized(matrix):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (1, 5), (4, 2, 3, 3)])
def test_steps_follow_the_formula_to_float32s_precision(shape):
    weight = nn.Parameter(torch.zeros(shape))
    optimizer = Muon([weight], lr=0.1, momentum=0.8)
    velocity = expected = 0
    for _ in range(3):
        weight.grad = torch.randn(shape)
        gradient = weight.grad.flatten(1).double().numpy()
        velocity = 0.8 * velocity + gradient
        expected -= 0.1 * 0.2 * max(gradient.shape) ** 0.5 * slowly_orthogonalized(gradient + 0.8 * velocity)
        optimizer.step()
    np.testing.assert_allclose(weight.detach().flatten(1), expected, atol=2e-6)


def test_it_equals_torchs_to_bfloat16s_precision():
    ours, theirs = (nn.Parameter(torch.zeros(8, 24)) for _ in range(2))
    optimizers = Muon([ours], lr=1.0), torch.optim.Muon([theirs], 1.0, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(8, 24)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_a_gradient_of_zero_changes_nothing():
    weight = nn.Parameter(torch.ones(2, 3))
    weight.grad = torch.zeros(2, 3)
    Muon([weight], lr=0.1).step()
    assert_close(weight.detach(), torch.ones(2, 3), rtol=0, atol=0)


@pytest.mark.parametrize("choice", ["muon", "Muon", {"class_path": "muon", "init_args": {"momentum": 0.95}}])
def test_the_matrices_go_to_muon_and_the_rest_to_adam(choice):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Linear(2, 3))
    muon, adam = make_optimizers(choice, model, [model], lr=0.1)
    assert (type(muon), type(adam)) == (Muon, torch.optim.Adam)
    assert [weight.dim() for weight in muon.param_groups[0]["params"]] == [4, 2]
    assert [weight.dim() for weight in adam.param_groups[0]["params"]] == [1, 1]


def test_a_momentum_of_1_is_refused():
    with pytest.raises(BadInput, match="momentum"):
        Muon([nn.Parameter(torch.ones(2, 3))], lr=0.1, momentum=1.0)
