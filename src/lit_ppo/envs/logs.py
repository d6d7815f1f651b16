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

Sums = dict[str, tuple[float, int]]  # by name, the sum over the steps that gave a finite value, and their number


class EnvLogs:
    """Keeps each step's mean of each entry. Tensors stay on their device until `sums`."""

    def __init__(self) -> None:
        self._steps: dict[str, list[Tensor | float]] = defaultdict(list)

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
                self._steps[name].append(value.detach().float().nan_to_num(math.nan, math.nan, math.nan).nanmean())
            elif isinstance(value, np.ndarray | np.generic) and value.size and value.dtype.kind in "biuf":
                finite = np.asarray(value)[np.isfinite(value)]
                self._steps[name].append(float(finite.mean()) if finite.size else math.nan)
            elif isinstance(value, Real):
                self._steps[name].append(float(value))
            else:
                self.add(value, envs, f"{name}/")

    def clear(self) -> None:
        self._steps.clear()

    def sums(self) -> Sums:
        tensors = defaultdict(list)
        for values in self._steps.values():
            for value in values:
                if isinstance(value, Tensor):
                    tensors[value.device].append(value)
        on_host = {device: iter(torch.stack(means).tolist()) for device, means in tensors.items()}  # one wait each
        sums = {}
        for name, values in self._steps.items():
            numbers = [next(on_host[value.device]) if isinstance(value, Tensor) else value for value in values]
            if finite := list(filter(math.isfinite, numbers)):
                sums[name] = math.fsum(finite), len(finite)
        return sums


def mean_logs(ranks: Iterable[Sums]) -> dict[str, float]:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for sums in ranks:
        for name, pair in sums.items():
            totals[name] += pair
    return {f"env/{name}": float(total / count) for name, (total, count) in totals.items()}
