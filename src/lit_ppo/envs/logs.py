"""The numbers that a simulator logs by itself, such as the terms of its reward."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.arrays import Array

Sums = dict[str, tuple[float, int]]  # by name, the sum over the steps or episodes that gave a value, and their number


class EnvLogs:
    """Keeps each step's mean of each entry. Tensors stay on their device until `sums`."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, torch.device | None], list] = defaultdict(list)  # by name and device

    def add(self, log: Any, envs: Array | None = None, prefix: str = "") -> None:
        """Add a mapping's numbers, arrays and tensors, or only their rows for some `envs`. The rest is ignored."""
        for key, value in log.items() if isinstance(log, Mapping) else ():
            if str(key).startswith("_") and key[1:] in log:  # Gymnasium's mask of the envs that gave an entry
                continue
            name = prefix + str(key).strip("/")
            rows = log.get(f"_{key}") if envs is None else envs
            if isinstance(value, Tensor | np.ndarray) and rows is not None and value.ndim:
                value = value[rows]
            if isinstance(value, Tensor) and value.numel():
                self._steps[name, value.device].append(value.detach().float().nan_to_num(*[math.nan] * 3).nanmean())
            elif isinstance(value, np.ndarray | np.generic) and value.size and value.dtype.kind in "biuf":
                finite = np.asarray(value)[np.isfinite(value)]
                self._steps[name, None].append(float(finite.mean()) if finite.size else math.nan)
            elif isinstance(value, Real):
                self._steps[name, None].append(float(value))
            else:
                self.add(value, envs, f"{name}/")

    def clear(self) -> None:
        self._steps.clear()

    def sums(self) -> Sums:
        finite: dict[str, list[float]] = defaultdict(list)
        for (name, device), means in self._steps.items():
            finite[name] += filter(math.isfinite, means if device is None else torch.stack(means).tolist())
        return {name: (math.fsum(means), len(means)) for name, means in finite.items() if means}


def mean_logs(ranks: Iterable[Sums]) -> dict[str, float]:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for sums in ranks:
        for name, pair in sums.items():
            totals[name] += pair
    return {f"env/{name}": float(total / count) for name, (total, count) in totals.items()}
