"""A `BatchSource` yields batches after PPO's passes. Lightning must know their number, and all ranks must share it."""

import pytest
import torch

from lit_ppo import Batch, BatchSource, ReplayBatch
from tests.contracts.harness import Harness, assert_shape, first_epoch_with_batches, unchanged

pytestmark = pytest.mark.seams("BatchSource")


def counts(candidate, seed=0):
    """Return each epoch's number of batches, until a few after the first with any, and the first `max_batches`."""
    epochs = first_epoch_with_batches(candidate) + 4
    harness = Harness(candidate, seed)
    limit, found = harness.plugin.max_batches, []
    for _ in range(epochs):
        found.append(len(list(harness.batches(harness.rollout()))))
    return found, limit


def test_it_yields_at_most_max_batches(candidate):
    found, limit = counts(candidate)
    assert max(found) <= limit, f"It yields more than max_batches = {limit}. Set that in __init__ or setup."


def test_the_number_of_batches_does_not_depend_on_a_ranks_experience(candidate):
    (a, _), (b, _) = counts(candidate, seed=1), counts(candidate, seed=2)
    assert a == b, f"Two ranks would yield {a} and {b} batches. Decide by the epoch, or by the stats in update."


def test_each_batch_has_a_scalar_loss(candidate):
    epoch, harness = first_epoch_with_batches(candidate), Harness(candidate)
    source = harness.plugin
    for _ in range(epoch):
        for batch in harness.batches(harness.rollout()):
            has_loss = type(source).loss is not BatchSource.loss
            assert has_loss or isinstance(batch, Batch | ReplayBatch), "Define loss, or yield Batch or ReplayBatch."
            loss = source.loss(batch) if has_loss else harness.model.loss(batch)
            assert_shape(loss, (), "The loss", "a scalar")
            assert loss.requires_grad, "The loss has no gradient. Is something detached, or computed under no_grad?"


def test_the_inputs_are_not_changed(candidate):
    epoch, harness = first_epoch_with_batches(candidate), Harness(candidate)
    for _ in range(epoch):
        rollout = harness.rollout()
        with unchanged("batches", rollout=rollout):
            list(harness.batches(rollout))
    segment = harness.segment()
    with torch.no_grad(), unchanged("add", segment=segment):
        harness.plugin.add(segment)
