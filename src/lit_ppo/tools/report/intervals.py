"""Statistics over seeds or episodes, as Agarwal et al. 2021 advise. Samples are along the last axis."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000
BLOCK_SIZE = 2**22  # the most samples that are drawn at once

Statistic = Callable[[np.ndarray], np.ndarray]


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
        value, low, high = (f"{x:.0f}" if abs(x) >= 1000 else f"{x:.4g}" for x in self)
        return value if np.isnan(self.low) else f"{value} [{low}, {high}]"


def estimate(samples: np.ndarray, statistic: Statistic, resamples: int = RESAMPLES) -> Estimate:
    """Add a percentile bootstrap interval. It is seeded, so the same samples in any order give the same one."""
    samples = np.sort(samples)
    if len(samples) < 2:
        return Estimate(float(statistic(samples)), np.nan, np.nan)
    generator, blocks = np.random.default_rng(0), math.ceil(resamples * len(samples) / BLOCK_SIZE)
    shape = (math.ceil(resamples / blocks), len(samples))
    draws = np.concatenate([statistic(generator.choice(samples, shape)) for _ in range(blocks)])
    return Estimate(float(statistic(samples)), *np.percentile(draws, [2.5, 97.5]).tolist())
