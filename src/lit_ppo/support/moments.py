"""Means and standard deviations that pool exactly over ranks and over time, in any units."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lit_ppo.support.distributed import stack_ranks

WIDE = (torch.float64, torch.int64, torch.int32)  # the dtypes whose values float32 cannot hold


@dataclass(frozen=True)
class Moments:
    """Count, mean and standard deviation, stacked as [3, ...]. In float64 on the CPU, since not every device has it.

    Nothing is squared in the samples' own units, where 1e-30 would vanish and 1e30 would overflow.
    """

    table: Tensor

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Moments":
        return cls(torch.zeros(3, *shape, dtype=torch.float64))

    @classmethod
    def of(cls, samples: Tensor) -> "Moments":
        """Return the moments of [N, ...] samples, pooled over all ranks. N may be 0."""
        return reduce(cls.merge, map(cls, stack_ranks(cls.of_this_rank(samples).table)))

    @classmethod
    def of_this_rank(cls, samples: Tensor) -> "Moments":
        if not len(samples):
            return cls.empty(samples.shape[1:])
        samples = as_floats(samples)
        largest = samples.abs().amax(0).clamp(min=4 * torch.finfo(samples.dtype).tiny)
        unit = (largest.log2() - 1).floor().exp2()  # a power of 2, so that dividing by it is exact
        std, mean = torch.std_mean(samples / unit, dim=0, correction=0)
        mean, std, unit = torch.stack([mean, std, unit]).cpu().double()
        return cls(torch.stack([torch.full_like(unit, len(samples)), mean * unit, std * unit]))

    def merge(self, new: "Moments", decay: float = 1.0) -> "Moments":
        """Pool with `new`, by the law of total variance. With `decay` below 1, this is an unbiased moving average."""
        old_count, old_mean, old_std = self.table
        new_count, new_mean, new_std = new.table
        count = decay * old_count + new_count
        share = new_count / count.clamp(min=1e-12)
        old_weight, new_weight = (1 - share).sqrt(), share.sqrt()
        within = torch.hypot(old_weight * old_std, new_weight * new_std)
        between = old_weight * new_weight * (new_mean - old_mean)
        return Moments(torch.stack([count, old_mean.lerp(new_mean, share), torch.hypot(within, between)]))

    @property
    def count(self) -> Tensor:
        return self.table[0]

    @property
    def mean(self) -> Tensor:
        return self.table[1]

    @property
    def std(self) -> Tensor:
        return self.table[2]

    @property
    def var(self) -> Tensor:
        return self.std**2

    @property
    def unbiased_std(self) -> Tensor:
        """The sample standard deviation, which is 0 for a single sample."""
        return self.std * (self.count / (self.count - 1).clamp(min=1)).sqrt()


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")  # Apple's GPUs, for one, have none


def as_floats(samples: Tensor) -> Tensor:
    """Convert to float32, or to float64 where that would lose digits."""
    return samples.double() if samples.dtype in WIDE and has_float64(samples.device) else samples.float()
