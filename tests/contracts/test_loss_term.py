"""A loss term, and the loss of a `RewardSignal`, are added to PPO's loss at each of its gradient steps."""

import pytest
import torch

from lit_ppo.support.trees import map_tensors
from tests.contracts.harness import Harness, assert_close, assert_shape, unchanged

pytestmark = pytest.mark.seams("LossTerm", "RewardSignal")


def term(candidate, harness, batch, output=None):
    """Return what the plug-in gives. A signal with no loss adds 0."""
    torch.manual_seed(1)  # a term may draw noise
    output = output or harness.policy(batch.step, batch.memory)
    if candidate.seam == "LossTerm":
        return harness.plugin(batch, output, harness.policy)
    loss = harness.plugin.loss(batch, output)
    return 0 * output.value if loss is None else loss


def reduced(loss, batch):
    return batch.mean(loss) if loss.dim() else loss


def with_active(batch, active):
    return batch._replace(step=batch.step._replace(active=active), loss_weight=active / active.sum().clamp(min=1))


def test_it_gives_a_scalar_or_a_loss_for_each_step(candidate):
    harness = Harness(candidate)
    batch = harness.minibatch()
    loss = term(candidate, harness, batch)
    is_scalar = isinstance(loss, torch.Tensor) and not loss.dim()
    assert_shape(loss, () if is_scalar else batch.target.shape, "The loss", "a scalar or [L, M]")
    assert loss.requires_grad, "The loss has no gradient. Is something detached, or computed under no_grad?"


def test_inactive_steps_do_not_count(candidate):
    losses = []
    for noise in (0.0, 1.0):
        harness = Harness(candidate)  # anew, in case the term has state
        batch = harness.minibatch()
        active = torch.ones_like(batch.step.active)
        active[:, 1::2] = False

        def disturb(part, shift=noise * ~active):
            return part + shift.view(*shift.shape, *[1] * (part.dim() - 2)) if part.is_floating_point() else part

        batch = with_active(map_tensors(disturb, batch._replace(action={}))._replace(action=batch.action), active)
        losses.append(reduced(term(candidate, harness, batch), batch))
    assert_close(*losses, "Padding and filler steps count in the loss. Return [L, M], or reduce with batch.mean.", 1e-6)


def test_a_batch_with_no_active_step_gives_a_finite_loss(candidate):
    harness = Harness(candidate)
    batch = harness.minibatch()
    batch = with_active(batch, torch.zeros_like(batch.step.active))
    loss = reduced(term(candidate, harness, batch), batch)
    assert loss.isfinite(), "The loss is NaN or inf when no step is active. Return [L, M], or reduce with batch.mean."


def test_the_inputs_are_not_changed(candidate):
    harness = Harness(candidate)
    batch = harness.minibatch()
    output = harness.policy(batch.step, batch.memory)
    with unchanged("The loss", batch=batch, output=vars(output)):
        term(candidate, harness, batch, output)
