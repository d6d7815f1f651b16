"""Refusing to train on fractions that an integer Box cuts off. `envs/spaces/casts.py` refuses them for a narrow one."""

from functools import reduce
from operator import getitem
from typing import Any

from lit_ppo.envs.spaces.casts import ADVICE, Convert, as_array, has_many_levels
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.support.errors import BadInput

DARK_IMAGES = 64  # in a row, from the start. Fewer may be a scene that fades in
SMALLEST_SIDE = 3


class FractionCheck:
    """An image that was resized to floats loses nothing. One that was scaled to [0, 1] does, as may other entries."""

    def __init__(self, layout: Layout, is_on: bool) -> None:
        self._layout = layout
        # For each entry that is still in doubt, how many of its values have had fractions.
        self._doubts = {name: 0 for name, leaf in layout.leaves.items() if is_on and has_many_levels(leaf)}

    def check(self, obs: Any, convert: Convert = as_array) -> None:
        """Check an observation or a batch of them, as the env gave it."""
        for name in list(self._doubts):
            leaf, given = self._layout.leaves[name], convert(reduce(getitem, self._layout.keys[name], obs), None)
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
