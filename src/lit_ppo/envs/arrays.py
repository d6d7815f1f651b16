"""One interface to NumPy arrays and torch tensors, so that an env's own kind is never converted or moved.

A value gets its space's shape and dtype only if that does not change it.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from types import ModuleType
from typing import Any, SupportsFloat

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from numpy.typing import ArrayLike
from torch import Tensor

from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import map_tensors

DType = np.dtype | type
Array = np.ndarray | Tensor
Flat = dict[str, Array]  # by path
Convert = Callable[[Any, DType | None], Any]  # makes an array of either kind from a value and a NumPy dtype


MANY_LEVELS = 255


def as_array(value: Any, dtype: DType | None = None) -> np.ndarray:
    """Convert like `np.asarray`, and also tensors that need a gradient, are on a GPU or are bfloat16."""
    try:
        return np.asarray(value, dtype)
    except (RuntimeError, TypeError):
        return np.asarray(map_tensors(lambda tensor: tensor.detach().cpu().double(), value), dtype)


def any_of(flags: Array) -> bool:
    """Act like `flags.any()`, which takes NumPy several times as long on a small array."""
    return bool(np.count_nonzero(flags) if type(flags) is np.ndarray else flags.any())


def is_finite(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size
    # A sum is one kernel, where `isfinite` is four. It may overflow, so only a finite one settles the matter.
    return not array.is_floating_point() or math.isfinite(array.sum()) or bool(array.isfinite().all())


class NumPyArrays:
    library: ModuleType = np  # for the functions that numpy and torch have under one name
    real = np.float64  # the dtype of rewards
    convert: Convert = staticmethod(as_array)
    full: Callable[..., Array] = staticmethod(np.full)
    zeros: Callable[..., Array] = staticmethod(np.zeros)
    copy: Callable[..., Array] = staticmethod(np.array)
    as_tensor: Callable[..., Tensor] = staticmethod(torch.from_numpy)

    def take(self, action: ArrayLike | Tensor, dtype: DType) -> Array:
        """Convert an action that a policy returned."""
        if isinstance(action, Tensor):
            action = action.numpy(force=action.requires_grad or not action.is_cpu)
        return np.asarray(action, dtype)

    def indices(self, flags: Array) -> Array:
        """Return where the [B] flags are true."""
        return flags.nonzero()[0]


class TorchArrays:
    library: ModuleType = torch
    real = np.float32  # not every device has float64
    copy: Callable[..., Array] = staticmethod(torch.clone)
    as_tensor: Callable[..., Tensor] = staticmethod(torch.as_tensor)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def convert(self, value: Any, dtype: DType | None) -> Tensor:
        wanted = _torch_dtype(dtype)
        is_there = type(value) is Tensor and value.device == self.device and not value.requires_grad
        if is_there and (wanted is None or value.dtype is wanted):
            return value
        return torch.as_tensor(value, dtype=wanted, device=self.device).detach()

    take = convert

    def full(self, shape: tuple[int, ...], value: float, dtype: DType | torch.dtype) -> Array:
        return torch.full(shape, value, dtype=_torch_dtype(dtype), device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: DType | torch.dtype) -> Array:
        return self.full(shape, 0, dtype)

    def indices(self, flags: Any) -> Array:
        return torch.where(flags)[0]


ArrayKind = NumPyArrays | TorchArrays


def arrays_of(obs: Any) -> ArrayKind:
    """Return the interface for the kind of array that an observation's first entry is."""
    while not isinstance(obs, Array) and isinstance(obs, Mapping | tuple) and len(obs):
        obs = next(iter(obs.values() if isinstance(obs, Mapping) else obs))
    return TorchArrays(obs.device) if isinstance(obs, Tensor) else NumPyArrays()


@cache
def _torch_dtype(dtype: DType | torch.dtype | None) -> torch.dtype | None:
    return dtype if isinstance(dtype, torch.dtype | None) else getattr(torch, np.dtype(dtype).name)


def conform(value: Any, leaf: Space, name: str, convert: Convert, batch: tuple[int, ...]) -> Array:
    """Return the value as a [*batch, *shape] array of the leaf's dtype, adding or dropping axes of size 1."""
    if value is None:
        raise BadInput(f"{name!r} is None.")
    given = convert(value, None)
    shape = batch + (leaf.shape or ())
    if given.shape != shape:
        if [size for size in given.shape if size != 1] != [size for size in shape if size != 1]:
            of_batch = f", so a batch of {batch[0]:,} needs {shape}" if batch else ""
            raise BadInput(
                f"{name!r} has shape {tuple(given.shape)}, but its space has shape {leaf.shape or ()}{of_batch}."
            )
        given = given.reshape(shape)
    if given.dtype is leaf.dtype or given.dtype is _torch_dtype(leaf.dtype):
        return given
    dtype = np.dtype(leaf.dtype)
    with np.errstate(all="ignore"):
        array = convert(given, dtype)
        if array.dtype == given.dtype or (dtype.kind == "f" and dtype.itemsize > 2):
            return array
        before, after = convert(given, np.float32), convert(array, np.float32)
        lost = (abs(after) == math.inf) & (after != before) if dtype.kind == "f" else after != before
    if lost.any() and not (has_many_levels(leaf) and (abs(after - before) < 1).all()):
        raise does_not_fit(name, before[lost][0], leaf)
    return array


def has_many_levels(leaf: Space) -> bool:
    """Return whether it is an integer Box as fine as an image. `FractionCheck` decides if it may lose its fractions."""
    if not (isinstance(leaf, Box) and leaf.low.dtype.kind in "iu" and leaf.low.size):
        return False
    return float(leaf.high.max()) - float(leaf.low.min()) >= MANY_LEVELS


def does_not_fit(name: str, value: SupportsFloat, leaf: Space) -> BadInput:
    return BadInput(
        f"{name!r} holds {value:g}, which does not fit its space's dtype {leaf.dtype}. Declare it as a Box of float32 "
        "in data.env's observation_space, or round it and keep it in range."
    )
