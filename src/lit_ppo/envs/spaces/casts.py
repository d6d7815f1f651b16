"""Converting a value to its space's shape and dtype, with an error if that would change it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import map_tensors

Convert = Callable[[Any, Any], Any]  # makes an array from a value and a NumPy dtype

MANY_LEVELS = 255
ADVICE = "Declare it as a Box of float32 in data.env's observation_space, or round it and keep it in range."


def as_array(value: Any, dtype: Any = None) -> np.ndarray:
    """Convert like `np.asarray`, and also tensors that need a gradient, are on a GPU or are bfloat16."""
    try:
        return np.asarray(value, dtype)
    except (RuntimeError, TypeError):
        return np.asarray(map_tensors(lambda tensor: tensor.detach().cpu().double(), value), dtype)


def conform(value: Any, leaf: Space, name: str, convert: Convert, batch: tuple[int, ...]) -> Any:
    """Return the value as a [*batch, *shape] array of the leaf's dtype, adding or dropping axes of size 1."""
    if value is None:
        raise BadInput(f"{name!r} is None.")
    given, shape = convert(value, None), batch + (leaf.shape or ())
    if given.shape != shape:
        if [size for size in given.shape if size != 1] != [size for size in shape if size != 1]:
            of_batch = f", so a batch of {batch[0]:,} needs {shape}" if batch else ""
            raise BadInput(
                f"{name!r} has shape {tuple(given.shape)}, but its space has shape {leaf.shape or ()}{of_batch}."
            )
        given = given.reshape(shape)
    if given.dtype is leaf.dtype:
        return given
    dtype = np.dtype(leaf.dtype)
    with np.errstate(all="ignore"):
        array = convert(given, dtype)
        if array.dtype == given.dtype or (dtype.kind == "f" and dtype.itemsize > 2):
            return array
        before, after = convert(given, np.float32), convert(array, np.float32)
        lost = (abs(after) == math.inf) & (after != before) if dtype.kind == "f" else after != before
    if lost.any() and not (has_many_levels(leaf) and (abs(after - before) < 1).all()):
        raise BadInput(f"{name!r} holds {before[lost][0]:g}, which does not fit its space's dtype {dtype}. {ADVICE}")
    return array


def has_many_levels(leaf: Space) -> bool:
    """Return whether it is an integer Box as fine as an image. `FractionCheck` decides if it may lose its fractions."""
    is_integer = isinstance(leaf, Box) and leaf.low.dtype.kind in "iu" and leaf.low.size > 0
    return is_integer and float(leaf.high.max()) - float(leaf.low.min()) >= MANY_LEVELS  # type: ignore[attr-defined]
