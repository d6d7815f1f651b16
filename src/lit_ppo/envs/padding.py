"""Turning an env's observations into values of their padded space, which `spaces/padded_spaces.py` describes."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from lit_ppo.envs.arrays import as_array
from lit_ppo.envs.infos import BatchStepResult, Options, ResetResult, StepResult, five_values
from lit_ppo.envs.inspection import GymEnv, space_of
from lit_ppo.envs.spaces.layout import WORDS_KEY, Arrays, Layout, children, leaf_spaces, shape_of, without
from lit_ppo.envs.spaces.padded_spaces import (
    EDGES,
    FEATURES,
    ITEMS,
    LINK,
    NODES,
    OPTIONS,
    PRESENT,
    STACKED,
    count_words,
    is_words,
    item_space,
    name_of,
    padded_space,
    padding_kind,
    subspace,
)
from lit_ppo.support.errors import BadInput, one_line

Pad = Callable[[Any], Any]

# What messages call the entries of an item, by path.
NAMES = {"nodes": {"obs": "nodes"}, "edges": {LINK: "edge_links", FEATURES: "edges"}}


def with_padding(env: GymEnv, max_items: int | None, hides_text: bool = False) -> GymEnv:
    """Wrap an env or a vector env if its observations need padding."""
    if (given := space_of(env, "observation")) is None:  # it is refused later
        return env
    if isinstance(env, gym.Env) and (fixed := fixed_texts(given)):
        rest = Dict([(key, child) for key, child in children(given) if key not in fixed])
        if rest and padder(padded_space(rest, max_items)) is None:
            return env if hides_text else FixedTexts(env, fixed)
    space = padded_space(given, max_items)
    if (pad := padder(space)) is None:
        return env
    space = without(is_words, space) if hides_text else space
    return PaddedEnvs(env, space, pad) if isinstance(env, VectorEnv) else PaddedEnv(env, space, pad)


class PaddedEnv(gym.Wrapper):
    """Passes on all but the observation as it comes, so that `Adapter` still sees a cost or a malformed result."""

    def __init__(self, env: gym.Env, space: gym.Space, pad: Pad) -> None:
        super().__init__(env)
        self.observation_space, self._pad = space, pad

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        return _with_first(self._pad, self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> StepResult:
        return _with_first(self._pad, self.env.step(action))


class PaddedEnvs(VectorWrapper):
    """Pads each env's observation. As in Gymnasium, a batch of such values is a tuple with one for each env."""

    def __init__(self, envs: VectorEnv, space: gym.Space, pad: Pad) -> None:
        super().__init__(envs)
        self._layout, self._pad = Layout(space, "obs"), pad
        self.single_observation_space = self._layout.space
        self.observation_space = batch_space(self._layout.space, envs.num_envs)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        return _with_first(self._pad_batch, self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> BatchStepResult:
        obs, reward, terminated, truncated, info = five_values(_with_first(self._pad_batch, self.env.step(actions)))
        if (final := info.get("final_obs")) is not None:
            padded = (None if last is None else self._pad(last) for last in final)
            info = info | {"final_obs": np.fromiter(padded, object)}
        return obs, reward, terminated, truncated, info

    def _pad_batch(self, batch: Any) -> Any:
        each = [self._pad(row_of(self._layout.space, batch, env)) for env in range(self.num_envs)]
        return self._layout.unflatten(self._layout.stack(each))


def _with_first(pad: Pad, result: Any) -> Any:
    return (pad(result[0]), *result[1:]) if isinstance(result, (tuple, list)) and len(result) > 1 else result


def fixed_texts(space: gym.Space) -> list[str]:
    """Return the keys of a Dict's texts that have only one value, as most of MiniGrid's missions have.

    Encoding them would only cost time. BabyAI's space declares no placeholders either, but holds any text.
    """
    entries: Iterable[tuple[str, Any]] = space.items() if isinstance(space, Dict) else ()
    missions = {key: text for key, text in entries if getattr(text, "ordered_placeholders", ()) is None}
    return [key for key, mission in missions.items() if not mission.contains(f"{mission.mission_func()} and more")]


class FixedTexts(gym.Wrapper):
    """Refuses such a text if it changes between episodes after all, since the policy would not see that."""

    def __init__(self, env: gym.Env, keys: list[str]) -> None:
        super().__init__(env)
        self._keys = keys
        self._seen: dict[str, str] = {}

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        result = self.env.reset(seed=seed, options=options)
        obs = result[0] if isinstance(result, tuple) and isinstance(result[0], dict) else {}
        for key in obs.keys() & self._keys:
            if obs[key] != self._seen.setdefault(key, obs[key]):
                raise BadInput(
                    f"data.env gives both {self._seen[key]!r} and {obs[key]!r} as its {key!r}, but its space holds "
                    "one text alone. Give its MissionSpace ordered_placeholders, or declare it as a Text."
                )
        return result


def padder(space: Space, keys: tuple = ()) -> Pad | None:
    """Return a function that pads an env's observation, or None if the space has nothing to pad."""
    if is_words(space):
        return partial(_pad_text, shape_of(subspace(space, WORDS_KEY))[0], keys)
    if kind := padding_kind(space):
        pad = {ITEMS: _PadSequence, NODES: _PadGraph, OPTIONS: _PadOneOf}[kind](space, keys)
        return partial(_pad_once, pad, kind, keys)
    pads = {key: pad for key, child in children(space) if (pad := padder(child, (*keys, key)))}
    return partial(_pad_entries, pads) if pads else None


def row_of(space: Space, batch: Any, index: int) -> Any:
    """Take one value from an unpadded batch. Gymnasium batches each padded kind of space as a tuple of values."""
    if not _has_entries(space):
        return batch[index]
    parts = {key: row_of(child, batch[key], index) for key, child in children(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


class _PadSequence:
    def __init__(self, space: Space, keys: tuple, things: str = "items") -> None:
        self.name, self.things = name_of(keys), things
        self.size = shape_of(subspace(space, PRESENT))[0]
        self.layout = Layout(item_space(subspace(space, ITEMS)), "obs", NAMES.get(things, {"obs": "item"}))
        self.item = self.layout.space
        self.pad_item = padder(self.item, keys)
        self.marker = {STACKED: ()} if STACKED in dict(children(space)) else {}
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

    def _flattened(self, value: Any, count: int) -> list[tuple[int | slice, Arrays]]:
        """Return (index, items) pairs: one slice for all items if they are arrays, and otherwise a pair for each."""
        if self.pad_item is None and (self.is_stacked or (count > 1 and not children(self.item))):
            return [(slice(count), self.layout.flatten_one(value, batch=(count,)))]
        each = [row_of(self.item, value, index) for index in range(count)] if self.is_stacked else value
        return list(enumerate(map(self.layout.flatten_one, map(self.pad_item, each) if self.pad_item else each)))


class _PadGraph:
    def __init__(self, space: Space, keys: tuple) -> None:
        self.name = name_of(keys)
        self.nodes = _PadSequence(subspace(space, NODES), keys, "nodes")
        self.edges = _PadSequence(subspace(space, EDGES), keys, "edges")

    def __call__(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, tuple | list) or len(value) != 3:
            raise BadInput(
                f"The observation {self.name!r} must be a GraphInstance(nodes, edges, edge_links), not a "
                f"{type(value).__name__}."
            )
        given, features, links = value
        nodes = self.nodes(given)
        links = self._links(links, int(nodes[PRESENT].sum()))
        if features is None and len(links) and FEATURES in dict(children(self.edges.item)):
            raise BadInput(f"The observation {self.name!r} has edge_links, but its edges are None.")
        return {NODES: nodes, EDGES: self.edges({LINK: links, FEATURES: features})}

    def _links(self, given: Any, nodes: int) -> np.ndarray:
        """Return [edges, 2]. PyTorch Geometric's [2, edges] is refused, since two edges could be read either way."""
        links = as_array([] if given is None else given)
        if not links.size:
            return np.zeros((0, 2), int)
        if links.shape[-1:] != (2,) or links.ndim > 2:
            advice = " Transpose it." if links.shape[:1] == (2,) else ""
            raise BadInput(
                f"The edge_links of the observation {self.name!r} have shape {links.shape}, but need one row of two "
                f"nodes for each edge.{advice}"
            )
        if (unknown := links[(links < 0) | (links >= nodes) | (links % 1 != 0)]).size:
            raise BadInput(
                f"The edge_links of the observation {self.name!r} name the node {unknown[0]:g}, but it has {nodes} "
                "nodes, counted from 0."
            )
        return links.reshape(-1, 2)


class _PadOneOf:
    def __init__(self, space: Space, keys: tuple) -> None:
        self.options = [_PadSequence(option, keys, "options") for _, option in children(subspace(space, OPTIONS))]

    def __call__(self, value: Any) -> dict[str, Any]:
        chosen, item = value
        if chosen not in range(len(self.options)):
            raise BadInput(f"The observation {self.options[0].name!r} is a OneOf with no space number {chosen}.")
        return {OPTIONS: tuple(pad([item] if index == chosen else []) for index, pad in enumerate(self.options))}


def _pad_text(slots: int, keys: tuple, value: Any) -> Mapping[str, np.ndarray]:
    if isinstance(value, str):
        return {WORDS_KEY: count_words(value, slots)}
    if isinstance(value, Mapping) and WORDS_KEY in value:
        return value
    if isinstance(value, tuple | list | np.ndarray) and all(isinstance(line, str) for line in np.ravel(value)):
        return {WORDS_KEY: count_words("\n".join(np.ravel(value)), slots)}
    raise BadInput(f"The observation {name_of(keys)!r} must be text, not {reprlib.repr(value)}.")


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
    if type(value) is dict or isinstance(value, Mapping):  # the first test is far quicker
        return {**value, **{key: pad(value[key]) for key, pad in pads.items() if key in value}}
    return tuple(_pad_entries(pads, dict(enumerate(value))).values()) if isinstance(value, tuple | list) else value


def _has_entries(space: Space) -> bool:
    """Return whether the space was a Dict or a Tuple before it was padded."""
    return isinstance(space, Dict | Tuple) and not (padding_kind(space) or is_words(space))


def _first_column(space: Space, batch: Any) -> Any:
    """Return an entry of a batch that has one row for each item."""
    while _has_entries(space):
        key, space = next((key, child) for key, child in children(space) if any(leaf_spaces(child)))
        batch = batch[key]
    return batch


def _filler(leaf: Space, size: int) -> np.ndarray:
    """Return `size` items of padding, which lie inside their space."""
    value = np.clip(0, leaf.low, leaf.high) if isinstance(leaf, Box) else getattr(leaf, "start", 0)
    return np.broadcast_to(value, (size, *shape_of(leaf))).astype(leaf.dtype)
