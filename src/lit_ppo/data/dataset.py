"""One epoch: act, make targets, hand out minibatches, and then replay batches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from lit_ppo.batch import Batch, ReplayBatch
from lit_ppo.contracts import ModuleSide
from lit_ppo.data.collector import Collector
from lit_ppo.data.happo import has_central_critic, turns
from lit_ppo.data.imitation import replay_metrics
from lit_ppo.data.minibatches import current_log_prob, minibatches
from lit_ppo.data.targets import Targets
from lit_ppo.distributed import rank
from lit_ppo.metrics import Row, by_team
from lit_ppo.networks.layers import evaluating
from lit_ppo.seeding import Stream, generator


@dataclass(eq=False)
class RolloutDataset(IterableDataset[Batch | ReplayBatch]):
    """`__iter__` must stay a generator and `__len__` must stay defined. Otherwise Lightning reads a batch ahead, and
    the rollout, the KL stop, HAPPO's factor and the replay would see stale weights and priorities."""

    module: ModuleSide
    collector: Callable[[], Collector]  # started on first use, once Lightning has restored and placed everything
    targets: dict[str, Targets]  # by team, like `num_minibatches`
    precision: Callable[[], AbstractContextManager]  # the updates' autocast; acting must match it for a ratio of 1
    rollout_steps: int
    passes: int
    num_minibatches: dict[str, int]
    chunk_length: int
    replay_updates: int  # of each team
    fixed_order: bool
    metrics: Row = field(default_factory=dict)

    def __len__(self) -> int:
        """At most."""
        return sum(self.passes * count + self.replay_updates for count in self.num_minibatches.values())

    def __iter__(self) -> Iterator[Batch | ReplayBatch]:
        collector = self.collector()
        with self.precision(), evaluating(collector.policy):
            rollouts = collector.collect(self.rollout_steps)
        ewma, rows = self.module.ewma, dict[str, Row]()
        for team, rollout in rollouts.items():
            rollouts[team], explained = self.targets[team].standardize(rollout, None if ewma is None else ewma.pool)
            rows[team] = {"ppo/explained_variance": explained}
        self.metrics = by_team(rows) | replay_metrics(collector.imitations, collector.history.env_steps)
        if (lagrangian := self.module.lagrangian) is not None:
            self.metrics |= lagrangian.update(collector.history.latest_cost)
            rollouts = {team: lagrangian.penalize(rollout) for team, rollout in rollouts.items()}

        seed, epoch = collector.seed, collector.history.epochs
        shuffle = generator(seed, Stream.SHUFFLE, rank(), epoch)
        order = None if self.fixed_order else generator(seed, Stream.TURNS, epoch)  # the same on all ranks
        for rollout in turns(rollouts, self._log_prob, order) if has_central_critic(rollouts) else rollouts.values():
            yield from self._passes(rollout, shuffle)

        draws = generator(seed, Stream.REPLAY, rank(), epoch)
        for imitation in collector.imitations.values():
            yield from imitation.batches(draws)

    def _passes(self, rollout: Batch, shuffle: torch.Generator) -> Iterator[Batch]:
        for _ in range(self.passes):
            steps = 0
            for batch in minibatches(rollout, self.num_minibatches[rollout.step.team], self.chunk_length, shuffle):
                steps += 1
                yield batch
            if not steps or self.module.kl_exceeded(steps):
                break

    def _log_prob(self, rollout: Batch) -> Tensor:
        policy, value_batch_size = self.module.policy, self.targets[rollout.step.team].value_batch_size
        with self.precision(), evaluating(policy):
            return current_log_prob(policy, rollout, self.chunk_length, value_batch_size)
