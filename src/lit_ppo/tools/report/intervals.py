"""Statistics over seeds or episodes, as Agarwal et al. 2021 advise. Samples are along the last axis."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000
BLOCK_SIZE = 2**22  # the most samples that are drawn at once
STRATIFIED_BLOCK = 100  # the resamples that are drawn at once, since a statistic may compare every pair of samples

Statistic = Callable[[np.ndarray], np.ndarray]
Strata = Sequence[np.ndarray]  # such as the scores of one method's runs, for each task


def mean(samples: np.ndarray) -> np.ndarray:
    return samples.mean(-1)


def interquartile_mean(samples: np.ndarray) -> np.ndarray:
    """Average all but the lowest and the highest quarter, each rounded down. Of three or fewer, that is the mean."""
    size = samples.shape[-1]
    return np.sort(samples)[..., size // 4 : size - size // 4].mean(-1)


class Estimate(NamedTuple):
    """A statistic and its 95% interval, which is NaN for a single sample."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return self._joined(*(f"{x:.0f}" if abs(x) >= 1000 else f"{x:.4g}" for x in self))

    def with_decimals(self, decimals: int) -> str:
        return self._joined(*(f"{x:z.{decimals}f}" for x in self))

    def _joined(self, value: str, low: str, high: str) -> str:
        return value if np.isnan(self.low) else f"{value} [{low}, {high}]"


def even_decimals(estimates: Sequence[Sequence[Estimate]]) -> int:
    """Return the decimals that give the largest number of each task three digits, or more if it has more."""
    sizes = [max((abs(estimate.value) for estimate in of_task), default=0.0) for of_task in estimates]
    return max((max(2 - math.floor(math.log10(size)), 0) for size in sizes if size), default=0)


def estimate(samples: np.ndarray, statistic: Statistic, resamples: int = RESAMPLES) -> Estimate:
    """Add a percentile bootstrap interval. It is seeded, so the same samples in any order give the same one."""
    samples = np.sort(samples)
    if len(samples) < 2:
        return Estimate(float(statistic(samples)), np.nan, np.nan)
    generator = np.random.default_rng(0)
    blocks = math.ceil(resamples * len(samples) / BLOCK_SIZE)
    shape = (math.ceil(resamples / blocks), len(samples))
    draws = np.concatenate([statistic(generator.choice(samples, shape)) for _ in range(blocks)])
    return Estimate(float(statistic(samples)), *np.percentile(draws, [2.5, 97.5]).tolist())


def stratified(strata: Strata, statistic: Callable[[Strata], np.ndarray], resamples: int = RESAMPLES) -> np.ndarray:
    """Return the statistic and its 95% interval, as [3, ...], from a bootstrap that resamples within each stratum."""
    strata = [np.sort(samples) for samples in strata]
    value = statistic(strata)
    if all(len(samples) < 2 for samples in strata):
        return np.stack([value, value * np.nan, value * np.nan])
    generator = np.random.default_rng(0)
    draws = [
        statistic([generator.choice(samples, (STRATIFIED_BLOCK, len(samples))) for samples in strata])
        for _ in range(resamples // STRATIFIED_BLOCK)
    ]
    return np.stack([value, *np.percentile(np.concatenate(draws), [2.5, 97.5], axis=0)])


def pooled_interquartile_mean(tasks: Strata) -> np.ndarray:
    return interquartile_mean(np.concatenate(tasks, axis=-1))


def performance_profile(tasks: Strata, thresholds: np.ndarray) -> np.ndarray:
    """Return the share of runs that score above each threshold, averaged over the tasks."""
    return np.mean([(scores[..., None] > thresholds).mean(-2) for scores in tasks], axis=0)


def probability_of_improvement(strata: Strata) -> np.ndarray:
    """Return the chance that a run beats one of the baseline, averaged over the tasks. A tie counts as a half.

    The strata are the method's scores for each task, and then the baseline's.
    """
    pairs = zip(strata[: len(strata) // 2], strata[len(strata) // 2 :], strict=True)
    signs = [np.sign(ours[..., :, None] - theirs[..., None, :]).mean((-2, -1)) for ours, theirs in pairs]
    return (1 + np.mean(signs, axis=0)) / 2
