"""Turning an env's observation into a value of its padded space, which `padded_spaces.py` describes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from lit_ppo.core.padded_spaces import (
    EDGES,
    FEATURES,
    ITEMS,
    LINK,
    NODES,
    OPTIONS,
    PRESENT,
    STACKED,
    children,
    item_space,
    name_of,
    padding_kind,
)
from lit_ppo.core.spaces import Arrays, Layout, leaf_spaces, shape_of
from lit_ppo.support.errors import BadInput, one_line

Pad = Callable[[Any], Any]


def padder(space: Any, keys: tuple = ()) -> Pad | None:
    """Return a function that pads an env's observation, or None if the space has nothing to pad."""
    if kind := padding_kind(space):
        pad = {ITEMS: _PadSequence, NODES: _PadGraph, OPTIONS: _PadOneOf}[kind](space, keys)
        return partial(_pad_once, pad, kind, keys)
    pads = {key: pad for key, child in children(space) if (pad := padder(child, (*keys, key)))}
    return partial(_pad_entries, pads) if pads else None


def row_of(space: Any, batch: Any, index: int) -> Any:
    """Take one value from an unpadded batch. Gymnasium batches a Sequence, Graph or OneOf as a tuple of values."""
    if padding_kind(space) or not isinstance(space, Dict | Tuple):
        return batch[index]
    parts = {key: row_of(child, batch[key], index) for key, child in children(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


class _PadSequence:
    def __init__(self, space: Dict, keys: tuple, things: str = "items") -> None:
        self.name, self.things, self.size = name_of(keys), things, shape_of(space[PRESENT])[0]
        self.layout = Layout(item_space(space[ITEMS]), "obs")
        self.item, self.pad_item = self.layout.space, padder(self.layout.space, keys)
        self.marker = {STACKED: ()} if STACKED in space.spaces else {}
        self.is_stacked = bool(self.marker) or things in ("nodes", "edges")
        self.blank = {name: _filler(leaf, self.size) for name, leaf in self.layout.leaves.items()}

    def __call__(self, value: Any) -> dict[str, Any]:
        count = len(_first_column(self.item, value) if self.is_stacked else value)
        if count > self.size:
            limit = "the square of data.max_items is" if self.things == "edges" else "data.max_items is"
            raise BadInput(f"The observation {self.name!r} has {count:,} {self.things}, but {limit} {self.size:,}.")
        items = {name: blank.copy() for name, blank in self.blank.items()}
        try:
            for place, flat in self._flattened(value, count) if count else ():
                for name, part in flat.items():
                    items[name][place] = part
        except BadInput as error:
            raise BadInput(f"Among the {self.things} of the observation {self.name!r}: {error}") from error
        present = (np.arange(self.size) < count).astype(np.int8)
        return {ITEMS: self.layout.unflatten(items), PRESENT: present, **self.marker}

    def _flattened(self, value: Any, count: int) -> list[tuple[Any, Arrays]]:
        """Return (index, items) pairs: one slice for all items if they are arrays, and otherwise a pair for each."""
        if self.pad_item is None and (self.is_stacked or (count > 1 and not children(self.item))):
            return [(slice(count), self.layout.flatten_one(value, batch=(count,)))]
        each = [row_of(self.item, value, index) for index in range(count)] if self.is_stacked else value
        return list(enumerate(map(self.layout.flatten_one, map(self.pad_item, each) if self.pad_item else each)))


class _PadGraph:
    def __init__(self, space: Any, keys: tuple) -> None:
        self.nodes, self.edges = _PadSequence(space[NODES], keys, "nodes"), _PadSequence(space[EDGES], keys, "edges")

    def __call__(self, value: Any) -> dict[str, Any]:
        given, features, links = value
        nodes, links = self.nodes(given), np.zeros((0, 2), int) if links is None else np.asarray(links)
        if ((links < 0) | (links >= nodes[PRESENT].sum()) | (links % 1 != 0)).any():
            raise BadInput(f"The observation {self.nodes.name!r} has an edge to a node that it does not have.")
        return {NODES: nodes, EDGES: self.edges({LINK: links, FEATURES: features})}


class _PadOneOf:
    def __init__(self, space: Any, keys: tuple) -> None:
        self.options = [_PadSequence(own, keys, "options") for own in space[OPTIONS]]

    def __call__(self, value: Any) -> dict[str, Any]:
        chosen, item = value
        if chosen not in range(len(self.options)):
            raise BadInput(f"The observation {self.options[0].name!r} is a OneOf with no space number {chosen}.")
        return {OPTIONS: tuple(pad([item] if index == chosen else []) for index, pad in enumerate(self.options))}


def _pad_once(pad: Pad, kind: str, keys: tuple, value: Any) -> Any:
    """Pad a value unless it is padded already, as the blank observation of an absent agent is."""
    if isinstance(value, Mapping) and kind in value:
        return value
    try:
        return pad(value)
    except BadInput:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise BadInput(f"{name_of(keys)!r} does not have the form of its space ({one_line(error)}).") from error


def _pad_entries(pads: dict[Any, Pad], value: Any) -> Any:
    """Pad some entries of a Dict or Tuple value. A malformed value is left for `Layout` to refuse."""
    if isinstance(value, Mapping):
        return {key: pads[key](part) if key in pads else part for key, part in value.items()}
    return tuple(_pad_entries(pads, dict(enumerate(value))).values()) if isinstance(value, tuple | list) else value


def _first_column(space: Any, batch: Any) -> Any:
    """Return an entry of a batch that has one row for each item."""
    while children(space) and not padding_kind(space):
        key, space = next((key, child) for key, child in children(space) if any(leaf_spaces(child)))
        batch = batch[key]
    return batch


def _filler(leaf: Any, size: int) -> np.ndarray:
    """Return `size` items of padding, which lie inside their space."""
    value = np.clip(0, leaf.low, leaf.high) if isinstance(leaf, Box) else getattr(leaf, "start", 0)
    return np.broadcast_to(value, (size, *shape_of(leaf))).astype(leaf.dtype)
