"""One epoch: act, make targets, hand out minibatches, and then replay batches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from torch.utils.data import IterableDataset

from lit_ppo.batch import Batch, ReplayBatch
from lit_ppo.contracts import Learner
from lit_ppo.data.collector import Collector
from lit_ppo.data.minibatches import minibatches
from lit_ppo.data.targets import Targets
from lit_ppo.distributed import rank
from lit_ppo.metrics import Row
from lit_ppo.networks.layers import evaluating
from lit_ppo.seeding import Stream, generator


@dataclass(eq=False)
class RolloutDataset(IterableDataset[Batch | ReplayBatch]):
    """`__iter__` must stay a generator and `__len__` must stay defined. Otherwise Lightning reads a batch ahead, and
    the rollout, the KL stop and the replay would see stale weights and priorities."""

    learner: Learner
    collector: Callable[[], Collector]  # started on first use, once Lightning has restored and placed everything
    targets: Targets
    precision: Callable[[], AbstractContextManager]  # the updates' autocast; acting must match it for a ratio of 1
    rollout_steps: int
    passes: int
    num_minibatches: int
    chunk_length: int
    replay_updates: int
    metrics: Row = field(default_factory=dict)

    def __len__(self) -> int:
        return self.passes * self.num_minibatches + self.replay_updates

    def __iter__(self) -> Iterator[Batch | ReplayBatch]:
        collector = self.collector()
        rollout, explained = self.targets.standardize(self._rollout(collector))
        self.metrics = {"ppo/explained_variance": explained}

        counters = (rank(), collector.history.rollouts)
        shuffle = generator(collector.seed, Stream.SHUFFLE, *counters)
        for _ in range(self.passes):
            yield from minibatches(rollout, self.num_minibatches, self.chunk_length, shuffle)
            if self.learner.kl_exceeded(self.num_minibatches):
                break

        if collector.imitation is not None:
            collector.imitation.warn_if_idle(collector.history.env_steps)
            self.metrics |= collector.imitation.metrics()
            yield from collector.imitation.batches(generator(collector.seed, Stream.REPLAY, *counters))

    def _rollout(self, collector: Collector) -> Batch:
        with self.precision(), evaluating(collector.policy):
            segment = collector.collect(self.rollout_steps)
            return self.targets.estimate(segment) if collector.queue is None else collector.queue.exchange(segment)
