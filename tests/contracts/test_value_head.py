"""A `ValueHead` is trained by its loss and read by its value, and the trainer relies on the one serving the other."""

import pytest
import torch

from lit_ppo.networks.value_heads import has_own_loss
from tests.contracts.harness import Harness, assert_close, assert_gradients_reach, assert_shape, unchanged

pytestmark = pytest.mark.seams("ValueHead")
L, M = 4, 5


def head_and_inputs(candidate):
    """Return the head, [L x M, F] features, and [L, M] targets."""
    policy = Harness(candidate).policy
    return policy.value_head.eval(), torch.randn(L * M, policy.towers[-1].size), torch.randn(L, M)


def value_and_loss(head, features, target):
    prediction = head(features).unflatten(0, target.shape)
    value = head.value(prediction)
    return value, head.loss(prediction, target) if has_own_loss(head) else (value - target).square()


def test_there_is_a_finite_value_and_loss_for_each_step_even_with_a_far_target(candidate):
    head, features, target = head_and_inputs(candidate)
    target[0, :2] = torch.tensor([-1000.0, 1000.0])
    value, loss = value_and_loss(head, features, target)
    assert_shape(value, (L, M), "The value", "[L, M]")
    assert_shape(loss, (L, M), "The loss", "[L, M]")


def test_steps_do_not_affect_each_other(candidate):
    head, features, target = head_and_inputs(candidate)
    among_others = [result[:1, :1] for result in value_and_loss(head, features, target)]
    problem = "A step's value or loss depends on the other steps, so padding would count."
    assert_close(value_and_loss(head, features[:1], target[:1, :1]), among_others, problem)


def test_gradients_reach_the_weights_and_the_features(candidate):
    head, features, target = head_and_inputs(candidate)
    loss = value_and_loss(head, features.requires_grad_(), target)[1].sum()
    (gradient,) = torch.autograd.grad(loss, features, retain_graph=True, materialize_grads=True)
    assert gradient.any(), "No gradient reaches the features, so the critic's body cannot learn."
    assert_gradients_reach(head, loss, "the loss")


def test_training_on_the_loss_takes_the_value_to_the_target(candidate):
    head, features, _ = head_and_inputs(candidate)
    features, target = features[:2], torch.tensor([[-1.0, 0.5]])
    optimizer = torch.optim.Adam(head.parameters(), lr=0.1)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=300)
    for _ in range(300):
        optimizer.zero_grad()
        value, loss = value_and_loss(head, features, target)
        loss.mean().backward()
        optimizer.step()
        decay.step()
    assert_close(value, target, "The loss does not take the value to the target. Do they use the same units?", 0.1)


def test_the_inputs_are_not_changed(candidate):
    head, features, target = head_and_inputs(candidate)
    with torch.no_grad(), unchanged("forward or loss", features=features, target=target):
        value_and_loss(head, features, target)
