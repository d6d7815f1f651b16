"""`model.optimizer` makes the optimisers, and the trainer steps each of them after one backward pass."""

import pytest
import torch
from torch.optim import Optimizer

from lit_ppo.support.trees import map_tensors
from tests.contracts.harness import Harness, assert_close

pytestmark = pytest.mark.seams("Optimizer")


def weights_and_optimizers(candidate):
    model, optimizers = Harness(candidate).model, []
    map_tensors(optimizers.append, model.configure_optimizers(), Optimizer)
    assert optimizers, "The factory must return an optimiser, or what Lightning's configure_optimizers may."
    return dict(model.named_parameters()), optimizers


def step(optimizers):
    for optimizer in optimizers:
        optimizer.step(lambda: None)  # the gradients are there already, so the closure has nothing to do


def test_every_weight_has_an_optimizer(candidate):
    weights, optimizers = weights_and_optimizers(candidate)
    held = {weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
    missing = [name for name, weight in weights.items() if weight.requires_grad and weight not in held]
    assert not missing, f"No optimiser has {', '.join(missing)}. Such a weight never learns."


def test_a_step_goes_against_the_gradient(candidate):
    weights, optimizers = weights_and_optimizers(candidate)
    for weight in weights.values():
        weight.detach().zero_()  # so that weight decay plays no part
        weight.grad = torch.randn_like(weight)
    gradients = {name: weight.grad.clone() for name, weight in weights.items()}
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group["lr"] or 1e-3  # a warm-up may start at 0
    step(optimizers)
    wrong = [name for name, weight in weights.items() if not (weight * gradients[name]).sum() < 0]
    assert not wrong, f"A step did not move {', '.join(wrong)} against the gradient."


def test_a_weight_with_no_gradient_stays(candidate):
    """Many steps leave weights out, such as those of another team."""
    weights, optimizers = weights_and_optimizers(candidate)
    for weight in weights.values():
        weight.grad = torch.randn_like(weight)
    step(optimizers)
    idle = [weight for name, weight in weights.items() if ".actor." in name]
    before = [weight.detach().clone() for weight in idle]
    for weight in idle:
        weight.grad = None
    step(optimizers)
    assert_close(idle, before, "A step moved a weight whose .grad is None. Skip such weights.", tolerance=0)
