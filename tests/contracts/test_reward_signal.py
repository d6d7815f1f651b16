"""A `RewardSignal` pays for a segment's steps. `test_loss_term.py` checks its loss."""

import pytest
import torch

from tests.contracts.harness import STEPS, Harness, assert_shape, unchanged

pytestmark = pytest.mark.seams("RewardSignal")


def test_each_step_has_a_reward(candidate):
    """Under `data.whole_episodes`, the segments' length changes from epoch to epoch."""
    harness = Harness(candidate)
    for steps in (STEPS, 1, 5):
        segment = harness.segment(steps)
        with torch.no_grad():
            assert_shape(harness.plugin.reward(segment), segment.reward.shape, "The reward", "[T, B]")


def test_a_segment_with_no_active_step_does_no_harm(candidate):
    """Under `data.whole_episodes`, an epoch in which no episode ends has such a segment."""
    harness = Harness(candidate)
    empty = harness.segment(1)
    with torch.no_grad():
        harness.plugin.reward(empty._replace(step=empty.step._replace(active=torch.zeros_like(empty.step.active))))
        assert harness.plugin.reward(harness.segment()).isfinite().all(), (
            "After a segment with no active step, the reward is NaN or inf. Leave running statistics alone there."
        )


def test_the_segment_is_not_changed(candidate):
    harness = Harness(candidate)
    segment = harness.segment()
    with torch.no_grad(), unchanged("reward", segment=segment):
        harness.plugin.reward(segment)


def test_each_step_keeps_an_advantage_and_the_rollout_is_not_changed(candidate):
    harness = Harness(candidate)
    rollout = harness.rollout()
    rollout = rollout._replace(advantage=3 * torch.randn_like(rollout.target))
    with unchanged("adjust_advantage", rollout=rollout):
        advantage = harness.plugin.adjust_advantage(rollout)
    assert_shape(advantage, rollout.target.shape, "The adjusted advantage", "[T, B]")
    assert not advantage.requires_grad, "The adjusted advantage serves many gradient steps, so detach it."
