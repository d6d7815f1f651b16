"""One epoch, which is one iteration of the algorithm: collect a rollout, and yield the batches to train on."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Generator, Tensor
from torch.utils.data import IterableDataset

from lit_ppo.rollout.collector import Collector
from lit_ppo.rollout.minibatches import Stack, stacks
from lit_ppo.rollout.plan import Plan
from lit_ppo.rollout.roller import Actor
from lit_ppo.seams import BatchSource
from lit_ppo.support.distributed import gather, rank
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, generator
from lit_ppo.types import AnyBatch, Batch, EarlyEnd, ReplayBatch, Segment, SourceBatch

Yielded = AnyBatch | Stack | EarlyEnd  # what one `training_step` gets


class Learner(Protocol):
    """All that an iteration asks of `PPO`. None of it changes a weight."""

    @property
    def has_gradients(self) -> bool: ...
    def evaluation_mode(self) -> AbstractContextManager[None]: ...
    def make_actor(self, generator: Generator) -> Actor: ...
    def estimate_advantages(self, segments: dict[str, Segment], stats: dict[str, float]) -> dict[str, Batch]: ...
    def standardize(self, rollouts: dict[str, Batch], stats: dict[str, float]) -> dict[str, Batch]: ...
    def rollout_log_prob(self, rollout: Batch) -> Tensor: ...
    def passes_to_stack(self, rollout: Batch) -> int: ...
    def start_pass(self, rollout: Batch, index: int) -> Batch: ...
    def end_pass(self, rollout: Batch) -> bool: ...


@dataclass(eq=False)
class RolloutDataset(IterableDataset[Yielded]):
    """Yields one epoch's batches. At each `yield`, Lightning calls `PPO.training_step` before the code here goes on.

    `__iter__` must stay lazy and `__len__` must stay defined. Otherwise Lightning reads a batch ahead, and the rollout,
    `target_kl` and the replay would see stale weights and priorities.
    """

    model: Learner
    collector: Collector
    plan: Plan

    def iteration(self) -> Iterator[Yielded]:
        """Collect a rollout, have its targets computed, and yield its batches. Each dict has an entry for each team."""
        model, collector = self.model, self.collector
        with model.evaluation_mode():
            segments, stats = collector.collect(model.make_actor)  # by default, one `Roller.roll`
            rollouts = model.estimate_advantages(segments, stats)
            rollouts = collector.source.select(rollouts)
            rollouts = model.standardize(rollouts, stats)
        del segments  # their final observations can take as much memory as the rollout

        shuffle = self._generator(Stream.SHUFFLE, rank())
        is_shuffled = len(rollouts) > 1 and not self.plan.fixed_order
        order = self._generator(Stream.TURNS) if is_shuffled else None  # the same on all ranks
        for rollout in collector.policy.in_turn(rollouts, model.rollout_log_prob, order):
            yield from self._passes(rollout, shuffle)
            if model.has_gradients:
                yield EarlyEnd()

        if not collector.batch_sources:
            return
        draws = self._generator(Stream.REPLAY, rank())
        for team, source in collector.batch_sources:
            yield from _batches_of(source, rollouts.get(team), draws)
            if model.has_gradients:
                yield EarlyEnd()

    def _passes(self, rollout: Batch, shuffle: Generator) -> Iterator[Batch | Stack]:
        """Yield PPO's minibatches, pass after pass: one by one, or in stacks if the updates are compiled."""
        model, plan = self.model, self.plan
        stacked = model.passes_to_stack(rollout)
        at_once = stacked or 1
        for index in range(0, plan.passes, at_once):
            rollout = model.start_pass(rollout, index)
            shuffled = stacks(rollout, plan.minibatches[rollout.step.team], plan.chunk_length, shuffle, at_once)
            if stacked:
                yield from (stack for stack in shuffled if stack.size)
            else:
                batches = (batch for stack in shuffled for batch in stack.minibatches())
                yield from _with_last_marked(batches) if index + 1 == plan.passes else batches
            if not model.end_pass(rollout):
                break

    def __iter__(self) -> Iterator[Yielded]:
        self._running = self.iteration()
        return self._running

    def __len__(self) -> int:
        """Return the largest number of batches that an epoch can have."""
        of_sources = sum(source.max_batches for _, source in self.collector.batch_sources)
        return self.plan.passes * sum(self.plan.minibatches.values()) + of_sources

    def finish(self) -> None:
        """Run a plug-in's code after its last `yield`, since Lightning stops once it has had `len(self)` batches."""
        next(self._running, None)

    def _generator(self, stream: Stream, *counters: int) -> Generator:
        history = self.collector.history
        return generator(history.seed, stream, *counters, history.epochs)


def _with_last_marked(batches: Iterable[Batch]) -> Iterator[Batch]:
    previous = None
    for batch in batches:
        if previous is not None:
            yield previous
        previous = batch
    if previous is not None:
        yield previous._replace(is_last=True)


def _batches_of(source: BatchSource, rollout: Batch | None, draws: Generator) -> Iterator[AnyBatch]:
    """Yield a source's batches. Refuse a count that would make Lightning drop some, or DDP hang."""
    key = f"data.batch_sources.{source.name}"
    has_loss = type(source).loss is not BatchSource.loss
    batches = iter(source.batches(rollout, draws))
    done = object()
    for number in range(1, source.max_batches + 2):
        data = next(batches, done)
        if len(set(gather(data is done))) > 1:
            raise BadInput(f"{key} must yield the same number of batches on every rank.")
        if data is done:
            return
        if number > source.max_batches:
            raise BadInput(f"{key} yields more batches in an epoch than its max_batches = {source.max_batches}.")
        batch = data if isinstance(data, Batch | ReplayBatch) and not has_loss else SourceBatch(source, data)
        yield batch._replace(is_last=number == source.max_batches)
