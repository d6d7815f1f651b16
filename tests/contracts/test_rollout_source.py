"""A `RolloutSource` collects each epoch's segment with the actor that it is given."""

import pytest

from lit_ppo import Batch, Segment
from lit_ppo.support.trees import tensors_in
from tests.contracts.harness import STEPS, Harness, assert_shape

pytestmark = pytest.mark.seams("RolloutSource")


def collect(harness, actor=None):
    collected = harness.plugin.collect(actor or harness.model.make_actor(harness.generator), STEPS)
    segments = [collected] if isinstance(collected, Segment) else collected
    is_one = isinstance(segments, list | tuple) and len(segments) == 1 and isinstance(segments[0], Segment)
    assert is_one, "For one agent, collect must return a list of one Segment."
    return segments[0]


def test_a_segments_columns_line_up(candidate):
    harness = Harness(candidate)
    for _ in range(3):
        segment = collect(harness)
        shape = segment.step.first.shape
        assert segment.sample, "The segment lacks the actor's samples. Keep the extras that the roller recorded."
        for name in ("step", "action", "reward", "terminated", "truncated", "infos", "extras"):
            for part in tensors_in(getattr(segment, name)):
                assert_shape(part, (*shape, *part.shape[2:]), f"segment.{name}", "[T, B, ...]")
        for part in segment.ended_obs.values():
            assert len(part) == segment.ended.sum(), "segment.ended_obs must have a row for each episode that ended."
        assert_shape(segment.final_step.first, shape[1:], "segment.final_step.first", "[B]")


def test_a_new_episode_starts_only_after_one_has_ended(candidate):
    harness = Harness(candidate)
    for _ in range(3):
        segment = collect(harness)
        starts, goes_on = segment.step.first[1:] & segment.step.active[1:], ~segment.ended & segment.step.active
        assert not (starts & goes_on[:-1]).any(), (
            "An episode starts although the one before has not ended, so advantages would leak from one to the other. "
            "Reset the roller only before a segment, or mark the last step as truncated."
        )


def test_it_acts_with_the_actor_of_each_epoch_and_counts_its_steps(candidate):
    harness = Harness(candidate)
    for _ in range(2):
        before, steps, actor = harness.plugin.env_steps, [], harness.model.make_actor(harness.generator)

        def spy(step, memory, steps=steps, actor=actor):
            steps.append(step)
            return actor(step, memory)

        collect(harness, spy)
        assert steps, "collect did not call the actor that it was given. Set self.roller.policy = actor each time."
        assert harness.plugin.env_steps > before, "env_steps must grow in each epoch, or the run never ends."


def test_it_selects_a_rollout_for_each_actor_critic(candidate):
    harness = Harness(candidate)
    for _ in range(2):
        selected = harness.plugin.select(harness.model.estimate_advantages({"": collect(harness)}, {}))
        is_whole = isinstance(selected, dict) and list(selected) == [""] and isinstance(selected[""], Batch)
        assert is_whole, "select must return a Batch under each name that it was given."
        shape = selected[""].step.first.shape
        for part in tensors_in(selected):
            assert_shape(part, (*shape, *part.shape[2:]), "Each column of the selected rollout", "[T, B, ...]")
