"""One interface to NumPy arrays and torch tensors, so that an env's own kind is never converted or moved."""

from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.spaces.casts import as_array

Array = Any  # of either kind


class NumPyArrays:
    convert: Any = staticmethod(as_array)
    empty: Any = staticmethod(np.empty)
    full: Any = staticmethod(np.full)
    copy: Any = staticmethod(np.array)
    real: Any = np.float64  # the dtype of rewards

    def take(self, action: Any) -> Array:
        """Convert an action that a policy returned."""
        return action.numpy(force=True) if isinstance(action, Tensor) else np.asarray(action)


class TorchArrays:
    copy: Any = staticmethod(torch.clone)
    real: Any = np.float32  # not every device has float64

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def convert(self, value: Any, dtype: Any) -> Array:
        return torch.as_tensor(value, dtype=None if dtype is None else _torch_dtype(dtype), device=self.device).detach()

    def take(self, action: Any) -> Array:
        return self.convert(action, None)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.empty(shape, dtype=_torch_dtype(dtype), device=self.device)

    def full(self, shape: tuple[int, ...], value: Any, dtype: Any) -> Array:
        return self.empty(shape, dtype).fill_(value)


def arrays_of(obs: Any) -> NumPyArrays | TorchArrays:
    """Return the interface for the kind of array that an observation's first entry is."""
    while isinstance(obs, Mapping | tuple) and len(obs):
        obs = next(iter(obs.values() if isinstance(obs, Mapping) else obs))
    return TorchArrays(obs.device) if isinstance(obs, Tensor) else NumPyArrays()


def library_of(array: Array) -> ModuleType:
    """Return numpy or torch, for the functions that both have under one name."""
    return np if isinstance(array, np.ndarray) else torch


@cache
def _torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
