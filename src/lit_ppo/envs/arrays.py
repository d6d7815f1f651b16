"""One interface to NumPy arrays and torch tensors, so that an env's own kind is never converted or moved."""

from collections.abc import Callable, Mapping
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lit_ppo.support.trees import map_tensors

DType = np.dtype | type
Array = np.ndarray | Tensor
Flat = dict[str, Array]  # by path
Convert = Callable[[Any, DType | None], Any]  # makes an array of either kind from a value and a NumPy dtype


def as_array(value: Any, dtype: DType | None = None) -> np.ndarray:
    """Convert like `np.asarray`, and also tensors that need a gradient, are on a GPU or are bfloat16."""
    try:
        return np.asarray(value, dtype)
    except (RuntimeError, TypeError):
        return np.asarray(map_tensors(lambda tensor: tensor.detach().cpu().double(), value), dtype)


class NumPyArrays:
    library: ModuleType = np  # for the functions that numpy and torch have under one name
    real = np.float64  # the dtype of rewards
    convert: Convert = staticmethod(as_array)
    full: Callable[..., Array] = staticmethod(np.full)
    copy: Callable[..., Array] = staticmethod(np.array)
    as_tensor: Callable[..., Tensor] = staticmethod(torch.from_numpy)

    def rows_like(self, row: Array, count: int, value: float) -> Array:
        return np.full((count, *row.shape), value, np.asarray(row).dtype)

    def take(self, action: ArrayLike | Tensor, dtype: DType) -> Array:
        """Convert an action that a policy returned."""
        return np.asarray(action.numpy(force=True) if isinstance(action, Tensor) else action, dtype)


class TorchArrays:
    library: ModuleType = torch
    real = np.float32  # not every device has float64
    copy: Callable[..., Array] = staticmethod(torch.clone)
    as_tensor: Callable[..., Tensor] = staticmethod(torch.as_tensor)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def convert(self, value: Any, dtype: DType | None) -> Tensor:
        return torch.as_tensor(value, dtype=None if dtype is None else _torch_dtype(dtype), device=self.device).detach()

    take = convert

    def rows_like(self, row: Array, count: int, value: float) -> Array:
        return torch.as_tensor(row).new_full((count, *row.shape), value)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        return torch.full(shape, value, dtype=_torch_dtype(dtype), device=self.device)


ArrayKind = NumPyArrays | TorchArrays


def arrays_of(obs: Any) -> ArrayKind:
    """Return the interface for the kind of array that an observation's first entry is."""
    while isinstance(obs, Mapping | tuple) and len(obs):
        obs = next(iter(obs.values() if isinstance(obs, Mapping) else obs))
    return TorchArrays(obs.device) if isinstance(obs, Tensor) else NumPyArrays()


@cache
def _torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
