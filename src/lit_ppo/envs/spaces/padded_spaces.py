"""Sequence, Graph, OneOf and Text observations as Dicts of fixed shape, which is all that the rest of the code sees.

With N for `data.max_items`:

    Sequence   @items     the feature space, with a first dimension of N
               @present   [N]: 1 where an item stands, and 0 in the padding
               @stacked   an empty entry, if the env gives an array for each entry of the items, and not a tuple
    Graph      @nodes     a Sequence of up to N nodes
               @edges     a Sequence of up to N x N: each has its @link, the indices of two nodes, and any @features
    OneOf      @options   for each of its spaces, a Sequence of at most one item
    Text       @words     counts of its hashed words, which need no vocabulary. A Sequence of texts is one text

The reserved keys say what a Dict stands for, so a checkpoint needs nothing but the padded space.
"""

import hashlib
import re
from functools import lru_cache

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, OneOf, Sequence, Space, Tuple

from lit_ppo.envs.spaces.layout import WORDS_KEY, Spec, children, is_text, map_children
from lit_ppo.support.errors import BadInput

ITEMS, PRESENT, NODES, EDGES, OPTIONS = "@items", "@present", "@nodes", "@edges", "@options"
LINK, FEATURES, STACKED = "@link", "@features", "@stacked"
MOST_ITEMS = 1000

FEWEST_SLOTS, MOST_SLOTS = 256, 4096


def padded_space(space: Space, max_items: int | None, keys: tuple = ()) -> Space:
    """Return the space with its Sequences, Graphs, OneOfs and texts padded, or the same object if it has none."""
    if isinstance(space, Dict | Tuple):
        padded = {key: padded_space(child, max_items, (*keys, key)) for key, child in children(space)}
        if all(padded[key] is child for key, child in children(space)):
            return space
        return Dict(list(padded.items())) if isinstance(space, Dict) else Tuple(padded.values())

    def sequence(feature: Space, size: int) -> Dict:
        return Dict({ITEMS: _repeated(padded_space(feature, max_items, keys), size), PRESENT: MultiBinary(size)})

    if isinstance(space, OneOf):
        return Dict({OPTIONS: Tuple(sequence(option, 1) for option in space.spaces)})
    if isinstance(space, Space) and is_text(text := space.feature_space if isinstance(space, Sequence) else space):
        return words_space(text)
    if not isinstance(space, Sequence | Graph):
        return space
    if max_items is None:
        kind, things = ("Graph", "nodes") if isinstance(space, Graph) else ("Sequence", "items")
        raise BadInput(
            f"The observation {name_of(keys)!r} is a {kind}. Set data.max_items to the most {things} in one."
        )
    if isinstance(space, Sequence):
        # For other items, stacking changes nothing.
        is_stacked = space.stack and isinstance(space.feature_space, Dict | Tuple)
        return Dict({**sequence(space.feature_space, max_items), **({STACKED: Tuple([])} if is_stacked else {})})
    edge = Dict({LINK: Box(0, max_items - 1, (2,), np.int16)})
    if space.edge_space is not None:
        edge[FEATURES] = space.edge_space
    return Dict([(NODES, sequence(space.node_space, max_items)), (EDGES, sequence(edge, max_items**2))])


def unpadded_space(space: Space) -> Space:
    """Undo `padded_space`, but for texts."""
    kind = padding_kind(space)
    if kind == ITEMS:
        return Sequence(_unpadded_item(space), stack=STACKED in dict(children(space)))
    if kind == NODES:
        edge = _unpadded_item(subspace(space, EDGES))
        return Graph(_unpadded_item(subspace(space, NODES)), dict(children(edge)).get(FEATURES))
    if kind == OPTIONS:
        return OneOf([_unpadded_item(option) for _, option in children(subspace(space, OPTIONS))])
    return map_children(unpadded_space, space) if isinstance(space, Dict | Tuple) else space


def repadded(spec: Spec, max_items: int) -> Spec:
    """Return the spec with its padded spaces padded to another size."""

    def repad(space: Space) -> Space:
        return padded_space(unpadded_space(space), max_items)

    state = spec.state and Dict([(key, repad(child)) for key, child in spec.state.items()])
    return spec._replace(observation=repad(spec.observation), state=state)


def _unpadded_item(sequence: Space) -> Space:
    return unpadded_space(item_space(subspace(sequence, ITEMS)))


def subspace(space: Space, key: str) -> Space:
    return dict(children(space))[key]


def padding_kind(space: Space) -> str | None:
    """Return ITEMS, NODES or OPTIONS for a Dict that stands for a Sequence, a Graph or a OneOf."""
    return next((key for key in (ITEMS, NODES, OPTIONS) if isinstance(space, Dict) and key in space.spaces), None)


def item_space(items: Space) -> Space:
    """Return the space of one item, which has no first dimension."""
    match items:
        case Dict() | Tuple():
            return map_children(item_space, items)
        case MultiDiscrete():
            kind = Discrete if items.nvec.ndim == 1 else MultiDiscrete
            return kind(items.nvec[0], start=items.start[0], dtype=items.nvec.dtype.type)
        case MultiBinary():
            return MultiBinary(items.shape[1:])
        case Box():
            return Box(np.array(items.low[0]), np.array(items.high[0]), items.shape[1:], items.low.dtype.type)
    return items


def _repeated(item: Space, size: int) -> Space:
    """Add a first dimension. Gymnasium's `batch_space` would turn choices and bits into a Box."""

    def repeat(array: np.ndarray | np.integer) -> np.ndarray:
        return np.repeat(np.asarray(array)[None], size, axis=0)

    match item:
        case Dict() | Tuple():
            return map_children(lambda child: _repeated(child, size), item)
        case Discrete(n=n) | MultiDiscrete(nvec=n):
            return MultiDiscrete(repeat(n), np.dtype(item.dtype).type, start=repeat(item.start))
        case MultiBinary():
            return MultiBinary((size, *item.shape))
        case Box():
            return Box(repeat(item.low), repeat(item.high), dtype=item.low.dtype.type)
    return item  # any other space is refused later


def name_of(keys: tuple) -> str:
    return "/".join(map(str, keys)) or "obs"


def words_space(text: Space) -> Dict:
    """Return a space with two slots for each character that the text may have. MiniGrid's mission sets no limit."""
    slots = min(max(2 * getattr(text, "max_length", 0), FEWEST_SLOTS), MOST_SLOTS)
    return Dict({WORDS_KEY: Box(0, 255, (slots,), np.uint8)})


def is_words(space: Space) -> bool:
    return isinstance(space, Dict) and WORDS_KEY in space.spaces


@lru_cache(maxsize=1024)  # a goal stays the same for a whole episode
def count_words(text: str, slots: int) -> np.ndarray:
    """Count each word twice: alone, and together with its position. A punctuation mark is a word too."""
    counts = np.zeros(slots, int)
    for position, word in enumerate(re.findall(r"\w+|\W", text)):
        if word != " ":
            counts[_slot(word, slots)] += 1
            counts[_slot(f"{position} {word}", slots)] += 1
    return counts.clip(max=255).astype(np.uint8)


def _slot(feature: str, slots: int) -> int:
    return int.from_bytes(hashlib.sha256(feature.encode(errors="replace")).digest()) % slots
