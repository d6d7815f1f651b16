"""Means and standard deviations that pool exactly over ranks and over time, in any units.

They are held in tensors, but computed in NumPy, whose calls cost far less on a few numbers. Only samples that are on a
device are reduced there, by torch.
"""

import math
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.support.distributed import stack_ranks, world_size

WIDE = (torch.float64, torch.int64, torch.int32)  # the dtypes whose values float32 cannot hold

OUTLIER_STDS = 10.0  # a sample counts as at most this many standard deviations from the mean
RARE = 0.01  # the share of a batch that lies beyond that limit at most, by Chebyshev's inequality
REPEATS = 3  # a size is real once this many batches have reached it
QUIETER = 100.0  # the statistics start again from recent batches that vary this many times less...
QUIET_SHARE = 1 / 3  # ...once those make up this share of all samples

Samples = Tensor | np.ndarray  # [N, ...]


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
    def of(cls, samples: Samples) -> "Moments":
        """Return the moments of [N, ...] samples, pooled over all ranks. N may be 0."""
        moments = cls.of_this_rank(samples)
        return moments if world_size() == 1 else reduce(cls.merge, map(cls, stack_ranks(moments.table)))

    @classmethod
    def of_this_rank(cls, samples: Samples) -> "Moments":
        if not len(samples):
            return cls.empty(samples.shape[1:])
        mean, std = _mean_and_std(_to_reduce(samples))
        return cls(torch.from_numpy(np.array([np.full(mean.shape, len(samples)), mean, std])))

    def merge(self, new: "Moments", decay: float = 1.0) -> "Moments":
        """Pool with `new`, by the law of total variance. With `decay` below 1, this is an unbiased moving average."""
        return Moments(torch.from_numpy(_merged(self.table.numpy(), new.table.numpy(), decay)))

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
    def unbiased_std(self) -> Tensor:
        """The sample standard deviation, which is 0 for a single sample."""
        count, _, std = self.table.numpy()
        return torch.from_numpy(np.asarray(std * np.sqrt(count / np.maximum(count - 1, 1))))


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")  # Apple's GPUs, for one, have none


def as_floats(samples: Tensor) -> Tensor:
    """Convert to float32, or to float64 where that would lose digits."""
    return samples.double() if samples.dtype in WIDE and has_float64(samples.device) else samples.float()


def samples_at(where: Tensor, values: Tensor) -> Tensor:
    """Return `values[where]`, to be read only. On the CPU it is a view if all are wanted, as they usually are."""
    return values.flatten(0, where.dim() - 1) if where.is_cpu and where.numpy().all() else values[where]


class RunningMoments:
    """The mean and standard deviation of each element, over all batches so far.

    - A sample is clipped to 10 standard deviations from the mean before it counts. Until there is a deviation, the
      bulk of the batch itself sets the limit.
    - A size that three batches have reached is no longer clipped, so a scale that grows is followed.
    - If the latest third of the samples varies 100 times less than all of them, the earlier ones are forgotten.

    Args:
        shape: The shape of one sample.
        decay: How much the earlier samples count for, at each new batch.
        across_ranks: Pool the batches of all ranks, which must then call `observe` together.
        ignores_rare: Go on clipping what fewer than 1% of a batch's samples reach, however often that happens.

    Attributes:
        fixed_floor: If above 0, nothing is clipped or forgotten, and `scale` is at least this.
    """

    def __init__(
        self, shape: tuple[int, ...] = (), decay: float = 1.0, across_ranks: bool = False, ignores_rare: bool = False
    ) -> None:
        self.decay = decay
        self.across_ranks = across_ranks
        self.ignores_rare = ignores_rare
        self.moments = Moments.empty(shape)
        self.fixed_floor = 0.0
        self._quiet = Moments.empty(shape)  # of the latest batches, for as long as they vary far less than all
        self._peaks = torch.zeros(REPEATS, *shape, dtype=torch.float64)  # the farthest that batches went, in order
        self._limits = torch.tensor([-math.inf, math.inf])

    @property
    def mean(self) -> Tensor:
        return self.moments.mean

    @property
    def std(self) -> Tensor:
        return self.moments.std

    def scale(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return what to divide by: the deviation, but no less than `dtype` resolves. A constant gets its own size."""
        if self.fixed_floor:
            return self.std.clamp(min=self.fixed_floor)
        _, mean, std = self.moments.table.numpy()
        size = np.abs(mean)
        precision = torch.finfo(dtype)
        of_a_constant = np.where(size > 0, size, 1.0)
        scale = np.where(std > 0, np.maximum(std, precision.eps * size), of_a_constant)
        return torch.from_numpy(np.maximum(scale, precision.tiny, out=scale))

    def observe(self, samples: Tensor, least_std: float = 0.0) -> None:
        """Add [N, ...] samples. N may be 0. For clipping, the deviation so far counts as at least `least_std`."""
        samples = as_floats(samples.cpu() if samples.dim() == 1 else samples)  # one copy, rather than several waits
        counted = _to_reduce(samples)
        if not self.fixed_floor:
            has_outliers = self._set_limits(counted, least_std)
            if has_outliers:
                counted = self.clip(samples)
        new = Moments.of(counted) if self.across_ranks else Moments.of_this_rank(counted)
        self.moments = self.moments.merge(new, self.decay)
        if not self.fixed_floor:
            self._forget_if_quiet(new)

    def clip(self, samples: Tensor) -> Tensor:
        """Clip as the latest `observe` did."""
        low, high = self._limits.to(samples.dtype).to(samples.device)
        return samples.clamp(low, high)

    def rescale(self, factor: float) -> None:
        """Act as if all samples so far had been multiplied by `factor`."""
        for moments in (self.moments, self._quiet):
            moments.table[1:] *= factor
        self._peaks *= factor

    def state_dict(self) -> Tensor:
        floor = torch.full_like(self._peaks[:1], self.fixed_floor)
        return torch.cat([self.moments.table, self._quiet.table, self._peaks, floor])

    def load_state_dict(self, state: Tensor) -> None:
        moments, quiet, self._peaks, floor = state.to("cpu", copy=True).split([3, 3, REPEATS, 1])
        self.moments, self._quiet = Moments(moments), Moments(quiet)
        self.fixed_floor = max(floor.flatten().tolist(), default=0.0)

    @np.errstate(all="ignore")
    def _set_limits(self, samples: Samples, least_std: float) -> bool:
        """Set the lowest and the highest value that counts for each element. Return whether any may need clipping."""
        _, mean, std = self.moments.table.numpy()
        centre = np.array(mean)
        reach = np.array(OUTLIER_STDS * np.maximum(std, least_std))
        peak = np.zeros(centre.shape)
        has_outliers = False
        if len(samples):
            library = _library_of(samples)
            lowest, highest = _on_host(library.amin(samples, 0), library.amax(samples, 0))
            is_beyond = (lowest < centre - reach) | (highest > centre + reach)
            has_outliers = bool(is_beyond.any())
        if has_outliers:
            samples = torch.as_tensor(samples)
            rare = int(RARE * len(samples))
            is_new, is_known = is_beyond & (reach == 0), is_beyond & (reach > 0)
            if is_new.any():
                new = samples[:, torch.as_tensor(is_new, device=samples.device)]
                middle = new.median(0).values
                centre[is_new], bulk = _on_host(middle, _bulk(new - middle, left_out=2 + rare))
                reach[is_new] = OUTLIER_STDS * bulk
            if is_known.any():
                known = samples[:, torch.as_tensor(is_known, device=samples.device)]
                deviations = known - torch.as_tensor(centre[is_known], dtype=known.dtype, device=known.device)
                (peak[is_known],) = _on_host(_bulk(deviations, left_out=rare if self.ignores_rare else 0))
        self._add_peak(peak)
        reach = np.maximum(reach, self._peaks.numpy()[-1])
        self._limits = torch.from_numpy(np.array([centre - reach, centre + reach]))
        return has_outliers

    def _add_peak(self, peak: np.ndarray) -> None:
        if self.across_ranks and world_size() > 1:
            peak = stack_ranks(torch.from_numpy(peak)).amax(0).numpy()
        if peak.any():
            self._peaks = torch.cat([self._peaks, torch.from_numpy(peak)[None]]).topk(REPEATS, dim=0).values

    @np.errstate(all="ignore")
    def _forget_if_quiet(self, new: Moments) -> None:
        whole = self.moments.table.numpy()
        quiet = _merged(self._quiet.table.numpy(), new.table.numpy(), self.decay)
        count, _, std = whole
        quiet_count, _, quiet_std = quiet
        is_quiet = QUIETER * quiet_std < std
        has_lasted = is_quiet & (quiet_std > 0) & (quiet_count >= QUIET_SHARE * count)
        self.moments = Moments(torch.from_numpy(np.where(has_lasted, quiet, whole)))
        self._quiet = Moments(torch.from_numpy(np.where(is_quiet & ~has_lasted, quiet, 0.0)))


@np.errstate(all="ignore")  # as in torch. A NaN is reported later, by the name of the term that it reaches
def _mean_and_std(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    library = _library_of(samples)
    largest = library.amax(abs(samples), 0) + 4 * library.finfo(samples.dtype).tiny
    unit = library.exp2(library.floor(library.log2(largest) - 1))  # a power of 2, so that dividing by it is exact
    deviations = samples / unit
    first = samples[0] / unit
    deviations -= first  # so that a constant's deviation is exactly 0
    shift = deviations.sum(0) / len(samples)
    deviations -= shift
    deviations *= deviations
    first, shift, squares, unit = _on_host(first, shift, deviations.sum(0), unit)
    return (first + shift) * unit, np.sqrt(squares / len(samples)) * unit


@np.errstate(all="ignore")
def _merged(old: np.ndarray, new: np.ndarray, decay: float) -> np.ndarray:
    old_count, old_mean, old_std = old
    new_count, new_mean, new_std = new
    count = decay * old_count + new_count
    share = new_count / np.maximum(count, 1e-12)
    old_weight, new_weight = np.sqrt(1 - share), np.sqrt(share)
    change = new_mean - old_mean
    within = np.hypot(old_weight * old_std, new_weight * new_std)
    between = old_weight * new_weight * change
    return np.array([count, old_mean + share * change, np.hypot(within, between)])


def _bulk(deviations: Tensor, left_out: int) -> Tensor:
    """Return each column's largest size in [N, K], leaving out that many larger ones, or half of those above 0."""
    sizes = deviations.abs()
    left_out = min(left_out, len(sizes) - 1)
    place = ((sizes > 0).sum(0, keepdim=True) // 2).clamp(max=left_out)
    return sizes.topk(left_out + 1, dim=0).values.gather(0, place)[0]


def _to_reduce(samples: Samples) -> Samples:
    """Return floats. On the CPU that is an array in column order, along which NumPy sums quickly and precisely."""
    if isinstance(samples, np.ndarray):
        return samples
    samples = as_floats(samples)
    return np.asfortranarray(samples.numpy(force=True)) if samples.is_cpu else samples.detach()


def _library_of(samples: Samples) -> ModuleType:
    return torch if isinstance(samples, Tensor) else np


def _on_host(*rows: Any) -> np.ndarray:
    """Stack arrays or tensors of one shape in float64, with one copy from the device."""
    return np.array(torch.stack(rows).numpy(force=True) if isinstance(rows[0], Tensor) else rows, dtype=np.float64)
