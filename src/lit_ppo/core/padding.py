"""Sequence, Graph and OneOf observations as Dicts of fixed shape, which is all that the rest of the code sees.

With N for `data.max_items`:

    Sequence   @items     the feature space, with a first dimension of N
               @present   [N]: 1 where an item stands, and 0 in the padding
    Graph      @nodes     a Sequence of up to N nodes
               @edges     a Sequence of up to N x N: each has its @link, the indices of two nodes, and any @features
    OneOf      @options   for each of its spaces, a Sequence of at most one item

The reserved keys say what a Dict stands for, so a checkpoint needs nothing but the padded space.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, OneOf, Sequence, Tuple

from lit_ppo.core.spaces import Layout, leaf_spaces, shape_of
from lit_ppo.support.errors import BadInput, one_line

ITEMS, PRESENT, NODES, EDGES, OPTIONS = "@items", "@present", "@nodes", "@edges", "@options"
LINK, FEATURES = "@link", "@features"
MOST_ITEMS, MOST_NODES = 100_000, 1000

Pad = Callable[[Any], Any]


def padded_space(space: Any, max_items: int | None, keys: tuple = ()) -> Any:
    """Return the space with its Sequences, Graphs and OneOfs padded, or the same object if it has none."""
    if isinstance(space, Dict | Tuple):
        children = {key: padded_space(child, max_items, (*keys, key)) for key, child in _children(space)}
        if all(children[key] is child for key, child in _children(space)):
            return space
        return Dict(list(children.items())) if isinstance(space, Dict) else Tuple(children.values())
    if isinstance(space, OneOf):
        return Dict({OPTIONS: Tuple(_sequence(padded_space(own, max_items, keys), 1) for own in space.spaces)})
    if not isinstance(space, Sequence | Graph):
        return space
    if max_items is None:
        kind, things = ("Graph", "nodes") if isinstance(space, Graph) else ("Sequence", "items")
        raise BadInput(f"The observation {_name(keys)!r} is a {kind}. Set data.max_items to the most {things} in one.")
    if isinstance(space, Sequence):
        return _sequence(padded_space(space.feature_space, max_items, keys), max_items)
    if max_items > MOST_NODES:
        raise BadInput(f"data.max_items is {max_items:,}, but a Graph can have at most {MOST_NODES:,} nodes.")
    edge: dict[str, Space] = {LINK: Box(0, max_items - 1, (2,), np.int16)}
    if space.edge_space is not None:
        edge[FEATURES] = padded_space(space.edge_space, max_items, keys)
    nodes = _sequence(padded_space(space.node_space, max_items, keys), max_items)
    return Dict([(NODES, nodes), (EDGES, _sequence(Dict(edge), max_items**2))])


def padding_kind(space: Any) -> str | None:
    """Return ITEMS, NODES or OPTIONS for a Dict that stands for a Sequence, a Graph or a OneOf."""
    return next((key for key in (ITEMS, NODES, OPTIONS) if isinstance(space, Dict) and key in space.spaces), None)


def item_space(items: Any) -> Any:
    """Return the space of one item, which has no first dimension."""
    match items:
        case Dict():
            return Dict([(key, item_space(child)) for key, child in items.items()])
        case Tuple():
            return Tuple(map(item_space, items))
        case MultiDiscrete():
            kind: Any = Discrete if items.nvec.ndim == 1 else MultiDiscrete
            return kind(items.nvec[0], start=items.start[0], dtype=items.dtype)
        case MultiBinary():
            return MultiBinary(items.shape[1:])
        case Box():
            return Box(np.array(items.low[0]), np.array(items.high[0]), items.shape[1:], items.low.dtype.type)
    return items


def padder(space: Any, keys: tuple = ()) -> Pad | None:
    """Return what turns an env's observation into a value of the padded space, or None if nothing in it is padded."""
    if kind := padding_kind(space):
        pad = {ITEMS: _PadSequence, NODES: _PadGraph, OPTIONS: _PadOneOf}[kind](space, keys)
        return partial(_pad_once, pad, kind, keys)
    pads = {key: pad for key, child in _children(space) if (pad := padder(child, (*keys, key)))}
    return partial(_pad_entries, pads) if pads else None


class _PadSequence:
    def __init__(self, space: Dict, keys: tuple, things: str = "items") -> None:
        item = item_space(space[ITEMS])
        self.name, self.things, self.size = _name(keys), things, shape_of(space[PRESENT])[0]
        self.layout, self.pad_item = Layout(item, "obs"), padder(item, keys) or (lambda value: value)
        self.first_keys = next(leaf_spaces(self.layout.space))[0]
        self.blank = {name: _filler(leaf, self.size) for name, leaf in self.layout.leaves.items()}

    def __call__(self, value: Any) -> dict[str, Any]:
        # With `stack=True`, Gymnasium gives an array for each entry. Otherwise it gives a tuple of items.
        column = reduce(getitem, self.first_keys, value) if self.layout.is_in(value) else None
        is_stacked = not self.first_keys or hasattr(column, "shape")
        count = len(column if is_stacked else value)  # type: ignore[arg-type]
        if count > self.size:
            raise BadInput(
                f"The observation {self.name!r} has {count:,} {self.things}, but data.max_items allows {self.size:,}."
            )
        items = {name: blank.copy() for name, blank in self.blank.items()}
        try:
            if is_stacked and count:
                for name, part in self.layout.flatten_one(value, batch=(count,)).items():
                    items[name][:count] = part
            for index, item in enumerate(() if is_stacked else value):
                for name, part in self.layout.flatten_one(self.pad_item(item)).items():
                    items[name][index] = part
        except BadInput as error:
            raise BadInput(f"Among the {self.things} of the observation {self.name!r}: {error}") from error
        return {ITEMS: self.layout.unflatten(items), PRESENT: (np.arange(self.size) < count).astype(np.int8)}


class _PadGraph:
    def __init__(self, space: Any, keys: tuple) -> None:
        self.nodes, self.edges = _PadSequence(space[NODES], keys, "nodes"), _PadSequence(space[EDGES], keys, "edges")

    def __call__(self, value: Any) -> dict[str, Any]:
        given, features, links = value
        nodes, links = self.nodes(given), np.zeros((0, 2), int) if links is None else np.asarray(links)
        if ((links < 0) | (links >= nodes[PRESENT].sum())).any():
            raise BadInput(f"The observation {self.nodes.name!r} has an edge to a node that it does not have.")
        return {NODES: nodes, EDGES: self.edges({LINK: links, FEATURES: features} if len(links) else ())}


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
        raise BadInput(f"{_name(keys)!r} does not have the form of its space ({one_line(error)}).") from error


def _pad_entries(pads: dict[Any, Pad], value: Any) -> Any:
    """Pad some entries of a Dict's or a Tuple's value. `Layout` refuses any other value, and missing entries."""
    if isinstance(value, Mapping):
        return {key: pads[key](part) if key in pads else part for key, part in value.items()}
    return tuple(_pad_entries(pads, dict(enumerate(value))).values()) if isinstance(value, tuple | list) else value


def _sequence(item: Space, size: int) -> Dict:
    return Dict({ITEMS: _repeated(item, size), PRESENT: MultiBinary(size)})


def _repeated(item: Any, size: int) -> Any:
    """Add a first dimension. Gymnasium's `batch_space` would turn choices and bits into a Box."""

    def repeat(array: Any) -> np.ndarray:
        return np.repeat(np.asarray(array)[None], size, axis=0)

    match item:
        case Dict():
            return Dict([(key, _repeated(child, size)) for key, child in item.items()])
        case Tuple():
            return Tuple(_repeated(child, size) for child in item)
        case Discrete(n=n) | MultiDiscrete(nvec=n):
            return MultiDiscrete(repeat(n), np.dtype(item.dtype).type, start=repeat(item.start))
        case MultiBinary():
            return MultiBinary((size, *item.shape))
        case Box():
            return Box(repeat(item.low), repeat(item.high), dtype=item.low.dtype.type)
    return item  # text is left out later, and any other space is refused


def _filler(leaf: Any, size: int) -> np.ndarray:
    """Return `size` items of padding, which lie inside their space."""
    value = np.clip(0, leaf.low, leaf.high) if isinstance(leaf, Box) else getattr(leaf, "start", 0)
    return np.broadcast_to(value, (size, *shape_of(leaf))).astype(leaf.dtype)


def _children(space: Any) -> list[tuple[Any, Space]]:
    return list(space.items() if isinstance(space, Dict) else enumerate(space) if isinstance(space, Tuple) else ())


def _name(keys: tuple) -> str:
    return "/".join(map(str, keys)) or "obs"
