"""One epoch, which is one iteration of the algorithm."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Generator, Tensor, nn
from torch.utils.data import IterableDataset

from lit_ppo.networks.layers import evaluating
from lit_ppo.rollout.collector import Collector
from lit_ppo.rollout.minibatches import current_log_prob, minibatches
from lit_ppo.seams import BatchSource
from lit_ppo.support.distributed import gather, rank
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, generator
from lit_ppo.types import AnyBatch, Batch, ReplayBatch, SourceBatch


@dataclass(eq=False)
class RolloutDataset(IterableDataset[AnyBatch]):
    """Yields one epoch's batches.

    `__iter__` must stay lazy and `__len__` must stay defined. Otherwise Lightning reads a batch ahead, and the rollout,
    `target_kl` and the replay would see stale weights and priorities.
    """

    model: Any  # the `PPO`
    collector: Collector
    precision: Callable[[], AbstractContextManager]  # the updates' autocast; acting must match it for a ratio of 1
    passes: int
    num_minibatches: dict[str, int]  # by actor-critic
    chunk_length: int
    fixed_order: bool

    def iteration(self) -> Iterator[AnyBatch]:
        """Collect a rollout, compute its targets, and yield its batches. Lightning trains on each at its `yield`."""
        model, collector = self.model, self.collector
        with self._inference():
            segments, stats = collector.collect(model.actor)
            rollouts = collector.source.select(model.prepare(segments, stats))
            rollouts = model.standardize(rollouts, stats)
        del segments  # their final observations can take as much memory as the rollout

        shuffle, order, draws = self._generators()
        for rollout in model.policy.in_turn(rollouts, self._log_prob, order):
            for index in range(self.passes):
                model.epoch_log.start_pass()
                if index and model.estimator.each_pass:
                    with self._inference():
                        rollout = model.targets[rollout.step.team].estimate_again(rollout)
                yield from minibatches(rollout, self.num_minibatches[rollout.step.team], self.chunk_length, shuffle)
                if not model.end_pass(rollout, self._log_prob):
                    break
            model.apply_gradients()  # any that are still accumulated

        for key, source in collector.batch_sources:
            yield from _batches_of(source, rollouts.get(key), draws)
            model.apply_gradients()

    def __iter__(self) -> Iterator[AnyBatch]:
        self._running = self.iteration()
        return self._running

    def __len__(self) -> int:
        """Return the largest number of batches that an epoch can have."""
        extra = sum(source.max_batches for _, source in self.collector.batch_sources)
        return self.passes * sum(self.num_minibatches.values()) + extra

    def finish(self) -> None:
        """Run the code after the last `yield`, since Lightning stops iterating once it has had `len(self)` batches."""
        next(self._running, None)

    @contextmanager
    def _inference(self, part: nn.Module | None = None) -> Iterator[None]:
        with self.precision(), evaluating(part or self.model):
            yield

    def _generators(self) -> tuple[Generator, Generator | None, Generator]:
        """Return the generators for shuffling, for the agents' order (the same on all ranks), and for batch sources."""
        seed, epoch = self.collector.seed, self.collector.history.epochs
        order = None if self.fixed_order else generator(seed, Stream.TURNS, epoch)
        return generator(seed, Stream.SHUFFLE, rank(), epoch), order, generator(seed, Stream.REPLAY, rank(), epoch)

    def _log_prob(self, rollout: Batch) -> Tensor:
        targets = self.model.targets[rollout.step.team]
        with self._inference(targets.policy):  # only this team: switching every team's mode each time is quadratic
            return current_log_prob(self.model.policy, rollout, self.chunk_length, targets.config.value_batch_size)


def _batches_of(source: BatchSource, rollout: Any, draws: Generator) -> Iterator[AnyBatch]:
    """Yield a source's batches. Refuse a count that would make Lightning drop some, or DDP hang."""
    key, batches, done = f"data.batch_sources.{source.name}", iter(source.batches(rollout, draws)), object()
    has_loss = type(source).loss is not BatchSource.loss
    for index in range(source.max_batches + 1):
        batch = next(batches, done)
        if len(set(gather(batch is done))) > 1:
            raise BadInput(f"{key} must yield the same number of batches on every rank.")
        if batch is done:
            return
        if index == source.max_batches:
            raise BadInput(f"{key} yields more batches in an epoch than its max_batches = {source.max_batches}.")
        yield batch if isinstance(batch, Batch | ReplayBatch) and not has_loss else SourceBatch(source, batch)
