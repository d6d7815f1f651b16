"""Converting a value to its space's shape and dtype, with an error if that would change it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from lit_ppo.envs.arrays import Array, Convert, as_array
from lit_ppo.support.errors import BadInput

if TYPE_CHECKING:
    from lit_ppo.envs.spaces.layout import Layout

MANY_LEVELS = 255
DARK_IMAGES = 64  # in a row, from the start. Fewer may be a scene that fades in
SMALLEST_SIDE = 3
ADVICE = "Declare it as a Box of float32 in data.env's observation_space, or round it and keep it in range."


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
    if not (isinstance(leaf, Box) and leaf.low.dtype.kind in "iu" and leaf.low.size):
        return False
    return float(leaf.high.max()) - float(leaf.low.min()) >= MANY_LEVELS


class FractionCheck:
    """An image that was resized to floats loses nothing. One that was scaled to [0, 1] does, as may other entries."""

    def __init__(self, layout: "Layout", is_on: bool) -> None:
        self._layout = layout
        # For each entry that is still in doubt, how many of its values have had fractions.
        self._doubts = {name: 0 for name, leaf in layout.leaves.items() if is_on and has_many_levels(leaf)}

    def check(self, obs: Any, convert: Convert = as_array) -> None:
        """Check an observation or a batch of them, as the env gave it."""
        for name in [*self._doubts]:
            leaf = self._layout.leaves[name]
            given = convert(self._layout.entry(obs, name), None)
            if given.dtype is leaf.dtype or "float" not in str(given.dtype):
                continue
            is_image = sum(side >= SMALLEST_SIDE for side in leaf.shape or ()) >= 2 and leaf.dtype == "uint8"
            if is_image and given.max() > 1:
                del self._doubts[name]
            elif len(fractions := given[given % 1 > 0]):
                self._doubts[name] += 1
                if not is_image:
                    raise BadInput(
                        f"{name!r} holds {fractions[0]:g}, which does not fit its space's dtype {leaf.dtype}. {ADVICE}"
                    )
                if self._doubts[name] >= DARK_IMAGES:
                    raise BadInput(
                        f"the image {name!r} holds fractions from 0 to 1, which its space's dtype uint8 would turn "
                        "into 0. Multiply it by 255, or declare it as Box(0, 1) of float32 in observation_space."
                    )
