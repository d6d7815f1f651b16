"""A `Body` sees other batches when it acts than when it trains, and the trainer relies on both giving the same."""

import pytest
import torch

from tests.contracts.harness import Harness, assert_close, assert_gradients_reach, assert_shape, unchanged

pytestmark = pytest.mark.seams("Body")
N = 6


def body_and_inputs(candidate):
    """Return the actor's body, in the mode that it acts and trains in, and [N, inputs] for it."""
    tower = Harness(candidate).policy.actor
    return tower.layers.eval(), torch.randn(N, tower.encoder.size)


def test_the_features_have_one_width_for_any_number_of_steps(candidate):
    body, x = body_and_inputs(candidate)
    width = body(x[:2]).shape[-1]
    for steps in (1, N):
        assert_shape(body(x[:steps]), (steps, width), "The output", "[N, F]")


def test_steps_do_not_affect_each_other(candidate):
    body, x = body_and_inputs(candidate)
    problem = "A step's features are random or depend on the rest of its batch, so the first ratio would not be 1."
    assert_close(torch.cat([body(step[None]) for step in x]), body(x), problem)


def test_gradients_reach_the_weights_and_the_inputs(candidate):
    body, x = body_and_inputs(candidate)
    features = body(x.requires_grad_())
    loss = (features * torch.randn_like(features)).sum()
    (gradient,) = torch.autograd.grad(loss, x, retain_graph=True, materialize_grads=True)
    assert gradient.any(), "No gradient reaches the inputs, so the encoder and the memory cannot learn."
    assert_gradients_reach(body, loss, "the output")


def test_the_inputs_are_not_changed(candidate):
    body, x = body_and_inputs(candidate)
    with torch.no_grad(), unchanged("forward", x=x):
        body(x)
