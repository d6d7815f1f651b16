"""Means and standard deviations that pool exactly over ranks and over time, in any units."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lit_ppo.support.distributed import stack_ranks

WIDE = (torch.float64, torch.int64, torch.int32)  # the dtypes whose values float32 cannot hold

OUTLIER_STDS = 10.0  # a sample counts as at most this many standard deviations from the mean
RARE = 0.01  # the share of a batch that lies beyond that limit at most, by Chebyshev's inequality
REPEATS = 3  # a size is real once this many batches have reached it
QUIETER = 100.0  # the statistics start again from recent batches that vary this many times less...
QUIET_SHARE = 1 / 3  # ...once those make up this share of all samples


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
    def unbiased_std(self) -> Tensor:
        """The sample standard deviation, which is 0 for a single sample."""
        return self.std * (self.count / (self.count - 1).clamp(min=1)).sqrt()


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")  # Apple's GPUs, for one, have none


def as_floats(samples: Tensor) -> Tensor:
    """Convert to float32, or to float64 where that would lose digits."""
    return samples.double() if samples.dtype in WIDE and has_float64(samples.device) else samples.float()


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
        size = self.mean.abs()
        precision = torch.finfo(dtype)
        of_a_constant = size.where(size > 0, 1.0)
        return self.std.maximum(precision.eps * size).where(self.std > 0, of_a_constant).clamp(min=precision.tiny)

    def observe(self, samples: Tensor, least_std: float = 0.0) -> None:
        """Add [N, ...] samples. N may be 0. For clipping, the deviation so far counts as at least `least_std`."""
        samples = as_floats(samples.cpu() if samples.dim() == 1 else samples)  # one copy, rather than several waits
        if not self.fixed_floor:
            self._limits = self._find_limits(samples, least_std)
            samples = self.clip(samples)
        new = Moments.of(samples) if self.across_ranks else Moments.of_this_rank(samples)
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

    def _find_limits(self, samples: Tensor, least_std: float) -> Tensor:
        """Return the lowest and the highest value that counts for each element, as [2, ...]."""
        centre = self.mean.clone()
        reach = OUTLIER_STDS * self.std.clamp(min=least_std)
        peak = torch.zeros_like(centre)
        if len(samples):
            lowest, highest = _on_host(torch.stack([samples.amin(0), samples.amax(0)]))
            is_beyond = (lowest < centre - reach) | (highest > centre + reach)
            if is_beyond.any():
                is_new, is_known = is_beyond & (reach == 0), is_beyond & (reach > 0)
                if is_new.any():
                    new = samples[:, is_new.to(samples.device)]
                    middle = new.median(0).values
                    centre[is_new] = _on_host(middle)
                    reach[is_new] = OUTLIER_STDS * _bulk(new - middle, left_out=2 + int(RARE * len(samples)))
                if is_known.any():
                    known = samples[:, is_known.to(samples.device)]
                    deviations = known - centre[is_known].to(known.dtype).to(known.device)
                    peak[is_known] = _bulk(deviations, left_out=int(RARE * len(samples)) if self.ignores_rare else 0)
        peak = stack_ranks(peak).amax(0) if self.across_ranks else peak
        if peak.any():
            self._peaks = torch.cat([self._peaks, peak[None]]).topk(REPEATS, dim=0).values
        reach = reach.maximum(self._peaks[-1])
        return torch.stack([centre - reach, centre + reach])

    def _forget_if_quiet(self, new: Moments) -> None:
        quiet = self._quiet.merge(new, self.decay)
        is_quiet = QUIETER * quiet.std < self.std
        has_lasted = is_quiet & (quiet.std > 0) & (quiet.count >= QUIET_SHARE * self.moments.count)
        self.moments = Moments(quiet.table.where(has_lasted, self.moments.table))
        self._quiet = Moments(quiet.table.where(is_quiet & ~has_lasted, 0.0))


def _bulk(deviations: Tensor, left_out: int) -> Tensor:
    """Return each column's largest size in [N, K], leaving out that many larger ones, or half of those above 0."""
    sizes = deviations.abs()
    left_out = min(left_out, len(sizes) - 1)
    place = ((sizes > 0).sum(0, keepdim=True) // 2).clamp(max=left_out)
    return _on_host(sizes.topk(left_out + 1, dim=0).values.gather(0, place)[0])


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()
