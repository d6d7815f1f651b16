"""Action masks. Whatever form an env gives, a mask becomes one flat row of booleans, true where a choice is legal.

The row has the choices of each Discrete and MultiDiscrete part of the action, in the order of the action space.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, Literal, TypeGuard, TypeVar

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space, Tuple
from torch import Tensor

from lit_ppo.envs.arrays import Array, any_of, arrays_of, as_array
from lit_ppo.envs.spaces.layout import Layout, choices_of, leaf_spaces
from lit_ppo.support.errors import BadInput

MASK_KEY = "action_mask"  # in an info or a Dict observation
MASK_METHOD = "action_masks"  # of an env
MASK_SOURCE_KEY = "mask_source"  # in an env's metadata: the value of `data.action_mask`

Rows = TypeVar("Rows", bound=Array)
MaskSource = Literal["method", "info", "observation"]
PLACES = {
    "method": f"{MASK_METHOD}()",
    "info": f'info["{MASK_KEY}"]',
    "observation": f'the observation\'s "{MASK_KEY}"',
}


class MaskLayout:
    """Reads and checks the masks of one action space.

    Args:
        source: Whose mask is used if an env gives several. Without it, they must agree.

    Attributes:
        size: The row's length.
        slices: Where each part of the action is in the row, by path.
        applies: False for a purely continuous action. Such an env's `action_mask` is ignored.
    """

    def __init__(self, action_space: Space, source: MaskSource | None = None) -> None:
        self.space, self.source = action_space, source
        self._layout = Layout(action_space, "action")
        leaves = self._layout.leaves
        self.applies = not all(isinstance(leaf, Box) and leaf.low.dtype.kind == "f" for leaf in leaves.values())
        self.slices: dict[str, slice] = {}
        self._groups: list[str] = []  # a name for each set of choices from which one is taken
        sizes: list[int] = []
        for name, leaf in leaves.items():
            if choices := choices_of(leaf):
                self.slices[name] = slice(sum(sizes), sum(sizes + choices))
                self._groups += [name] if len(choices) == 1 else [f"{name}[{i}]" for i in range(len(choices))]
                sizes += choices
        self.size = sum(sizes)
        self._starts = np.array([0, *accumulate(sizes[:-1])])
        lowest = [low for lows, _ in self._layout.ranges.values() for low in lows.ravel().tolist()]
        self._ranges = [range(low, low + size) for low, size in zip(lowest, sizes, strict=True)]

    def find(self, observation: Any, info: Mapping[str, Any] | None, from_method: Any = None) -> np.ndarray | None:
        """Return one env's mask: from its `action_masks()`, its info or its observation."""
        if not self.applies:
            return None
        masks = {} if from_method is None else {"method": from_method}
        if _is_mapping(info) and (given := info.get(MASK_KEY)) is not None:
            masks["info"] = given
        if _is_mapping(observation) and (seen := observation.get(MASK_KEY)) is not None:
            is_stacked = isinstance(seen, np.ndarray) and seen.shape[1:] == (self.size,)
            masks["observation"] = seen[-1] if is_stacked else seen  # the newest of stacked frames
        return self.one_of(masks, self.row) if masks else None

    def one_of(self, masks: dict[str, Any], read: Callable[[Any], Rows]) -> Rows | None:
        """Return the mask to use, as `read` converts it. `masks` has those that were given, by source."""
        if not masks:
            return None
        first, *others = masks
        rows = read(masks[self.source if self.source in masks else first])
        if self.source is None:
            for other in others:
                with suppress(BadInput):  # a mask for the action space inside a wrapper may not fit
                    if arrays_of(rows).library.all(read(masks[other]) == rows):
                        continue
                raise BadInput(
                    f"data.env gives action masks that disagree, in {PLACES[first]} and in {PLACES[other]}. Set "
                    f"data.action_mask to {first} or to {other}, whichever is right."
                )
        return rows

    def row(self, mask: Any) -> np.ndarray:
        is_flat = type(mask) is np.ndarray and mask.ndim == 1  # the usual form needs no walk through the space
        return _checked(self.space, mask, self.size) if is_flat else _row(self.space, mask)

    def rows(self, masks: Array) -> Array:
        """Check and convert the flat masks of several envs, which are already stacked."""
        return _checked(self.space, masks.reshape(len(masks), -1), self.size)

    def allows(self, row: np.ndarray, action: Any) -> bool:
        """Return whether a row allows one env's action, as the env takes it."""
        parts = self._layout.flatten(action)
        values = [value for name in self.slices for value in parts[name].ravel().tolist()]
        groups = zip(values, self._ranges, self._starts.tolist(), strict=True)
        return all(value in choices and row[start + value - choices.start] for value, choices, start in groups)

    def find_empty_mask(self, rows: Array) -> tuple[int, str] | None:
        """Return the index of the first mask row that allows no choice for some part, and that part's name."""
        has_legal: Array
        if isinstance(rows, Tensor):
            has_legal = torch.stack([part.any(1) for part in rows.tensor_split(self._starts[1:].tolist(), 1)], dim=1)
        else:
            has_legal = np.logical_or.reduceat(rows, self._starts, axis=1)
        if not any_of(~has_legal):
            return None
        row, group = np.argwhere((~has_legal).tolist())[0]
        return int(row), self._groups[group]


def mask_entry(observation_space: Space | None) -> Space | None:
    """Return the space of the observation's action mask, if it has one."""
    return observation_space.spaces.get(MASK_KEY) if isinstance(observation_space, Dict) else None


def _is_mapping(value: object) -> TypeGuard[Mapping]:
    """Settle the usual cases without the abstract class, whose test is slow."""
    return type(value) is dict or (type(value) not in (np.ndarray, int) and isinstance(value, Mapping))


def _row(space: Space, mask: Any) -> np.ndarray:
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - space.keys():
            raise BadInput(f"The action mask has the entry {unknown.pop()!r}, which {space} does not have.")
        return np.concatenate([_row(child, mask.get(key)) for key, child in space.items()])
    if isinstance(space, Tuple) and _is_nested(mask) and len(mask) == len(space):
        return np.concatenate([_row(child, part) for child, part in zip(space, mask, strict=True)])
    if mask is None:
        return np.ones(sum(_sizes(space)), bool)
    pieces, sizes = _pieces(mask), _sizes(space)
    if len(pieces) > 1 and not set(accumulate(lengths := [len(piece) for piece in pieces])) <= set(accumulate(sizes)):
        raise BadInput(f"The action mask has parts of {lengths} entries, but those of {space} have {sizes} choices.")
    return _checked(space, np.concatenate(pieces), sum(sizes))


def _checked(space: Space, flat: Any, size: int) -> Any:
    if flat.shape[-1] != size or not size:
        raise BadInput(
            f"The action mask has {flat.shape[-1]} entries, but {space} has {size} choices in Discrete and "
            "MultiDiscrete parts. Only those can be masked, so declare choices as one of them."
        )
    legal = flat == 1
    # An additive mask, with 0 for legal and -inf for illegal, would be read the wrong way round.
    if flat.dtype != bool and flat.dtype is not torch.bool and any_of(flat != legal):
        raise BadInput("An action mask must hold only true or 1 for legal, and false or 0 for illegal.")
    return legal


def _sizes(space: Space) -> list[int]:
    return [size for _, leaf in leaf_spaces(space) for size in choices_of(leaf)]


def _is_nested(mask: Any) -> bool:
    first = mask[0] if isinstance(mask, tuple | list) and mask else 0
    return isinstance(first, tuple | list | Mapping | None) or getattr(first, "ndim", 0) > 0


def _pieces(mask: Any) -> list[np.ndarray]:
    return [piece for part in mask for piece in _pieces(part)] if _is_nested(mask) else [as_array(mask).reshape(-1)]
