"""Means and variances that pool exactly over ranks and over time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_ppo.support.distributed import stack_ranks


@dataclass(frozen=True)
class Moments:
    """Count, mean and variance, stacked as [3, ...]. In float64 on the CPU, since not every device has float64."""

    table: Tensor

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Moments":
        return cls(torch.zeros(3, *shape, dtype=torch.float64))

    @classmethod
    def of(cls, samples: Tensor) -> "Moments":
        """Return the moments of [N, ...] samples, pooled over all ranks. N may be 0."""
        table = cls.empty(samples.shape[1:]).table
        if len(samples):
            var, mean = torch.var_mean(samples.float(), dim=0, correction=0)
            table[0], table[1], table[2] = len(samples), mean.cpu(), var.cpu()
        return cls._pool(stack_ranks(table))

    def merge(self, new: "Moments", decay: float = 1.0) -> "Moments":
        """Pool with `new`. With `decay` below 1 this is a moving average, whose bias the decayed count corrects."""
        tables = torch.stack([self.table, new.table])
        tables[0, 0] *= decay
        return self._pool(tables)

    @classmethod
    def _pool(cls, tables: Tensor) -> "Moments":
        """Pool the groups in [groups, 3, ...] by the law of total variance."""
        counts, means, variances = tables.unbind(1)
        count = counts.sum(0)
        shares = counts / count.clamp(min=1e-12)
        mean = (shares * means).sum(0)
        return cls(torch.stack([count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)]))

    @property
    def count(self) -> Tensor:
        return self.table[0]

    @property
    def mean(self) -> Tensor:
        return self.table[1]

    @property
    def var(self) -> Tensor:
        return self.table[2]

    @property
    def unbiased_std(self) -> Tensor:
        """The sample standard deviation, which is 0 for a single sample."""
        return (self.var * self.count / (self.count - 1).clamp(min=1)).sqrt()
