"""Gymnasium spaces as flat dicts by path, and as plain data.

A plain space has one entry, named by `root` ("obs" or "action"). A Dict or Tuple has one for each leaf: "arm/angle".
Text is left out: `envs/padding.py` has turned it into numbers wherever a policy should see it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from lit_ppo.envs.arrays import Array, Convert, any_of, as_array, conform
from lit_ppo.support.errors import BadInput, one_line

Arrays = dict[str, np.ndarray]

AGENT_ID = "@id"  # the path of the input that tells a shared policy which agent it acts for
WORDS_KEY = "@words"  # the one key of the Dict that stands for a text

# torch has few operations for unsigned integers above 8 bits, so they are converted to a wider dtype.
WIDER = {np.dtype(narrow): np.dtype(wide) for narrow, wide in (("u2", "i4"), ("u4", "i8"), ("u8", "f8"))}


class Leaf(NamedTuple):
    path: str
    dtype: np.dtype | None
    is_discrete: bool
    shape: tuple[int, ...] | None


Template = dict[str, "Template"] | list["Template"] | Leaf  # mirrors a space, and is much faster to walk


class Layout:
    """Converts a space's values, single or batched, to and from flat dicts of arrays.

    Args:
        names: What messages call an entry, by its path, where the user does not know it by that.
    """

    def __init__(self, space: Space, root: str, names: Mapping[str, str] | None = None) -> None:
        self.root, self.names = root, names or {}
        has_text = root == "obs" and any(is_text(leaf) for _, leaf in leaf_spaces(space))
        self.space = without(is_text, space) if has_text else space
        found = list(leaf_spaces(self.space))
        self.keys = {self._name(keys): keys for keys, _ in found}
        self.leaves = {self._name(keys): leaf for keys, leaf in found}
        if not found or len(self.leaves) < len(found):
            raise BadInput(f"The {root} space {space} needs an entry, and no two with one path.")
        self._template = self._template_of(self.space, ())
        self.keeps_dtypes = not any(leaf.dtype in WIDER for leaf in self.leaves.values())  # when flattening
        self.dtypes: dict[str, np.dtype] = {}
        self.ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name, leaf in self.leaves.items():
            if leaf.shape is None or leaf.dtype is None or leaf.dtype.kind not in "biuf" or leaf.dtype.itemsize > 8:
                raise BadInput(f"The {root} space holds a {type(leaf).__name__} at {name!r}, which is not supported.")
            self.dtypes[name] = WIDER.get(leaf.dtype, leaf.dtype)
            if isinstance(leaf, Discrete | MultiDiscrete):
                self.ranges[name] = (np.asarray(leaf.start), leaf.start + np.reshape(choices_of(leaf), leaf.shape))

    def entry(self, value: Any, name: str) -> Any:
        """Return the part of a value that is at this path."""
        for key in self.keys[name]:
            value = value[key]
        return value

    def entries(self, value: Any) -> dict[str, Any]:
        if isinstance(self._template, Leaf):
            return {self.root: value}
        return {name: self.entry(value, name) for name in self.keys}

    def flatten(self, value: Any, convert: Convert = np.asarray) -> Arrays:
        return {name: convert(self.entry(value, name), dtype) for name, dtype in self.dtypes.items()}

    def flatten_one(self, value: Any, convert: Convert = as_array, batch: tuple[int, ...] = ()) -> Arrays:
        """Flatten one value, or one `batch`, and refuse it unless it fits the space's entries, shapes and dtypes."""
        flat = {}
        for name, leaf in self.leaves.items():
            shown = self.names.get(name, name)
            try:
                array = conform(self.entry(value, name), leaf, shown, convert, batch)
            except BadInput:
                raise
            except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
                raise BadInput(f"{shown!r} does not have the form of its space ({one_line(error)}).") from error
            flat[name] = convert(array, self.dtypes[name])
        return flat

    def exact_copy(self, value: Any) -> Any:
        """Return a copy of a value that has the space's own form, and otherwise None."""
        return _exact_copy(self._template, value)

    def cast(self, value: Any) -> Any:
        """Return a copy of one value in the space's own form, or refuse it as `flatten_one` does."""
        return self.unflatten(self.flatten_one(value), np.array)

    def is_in(self, value: Any) -> bool:
        """Return whether `value` has all of the space's entries."""
        try:
            self.entries(value)
        except (LookupError, TypeError):
            return False
        return True

    def find_out_of_range(self, batch: Mapping[str, Array], convert: Convert = np.asarray) -> tuple[int, str] | None:
        """Return the index of the first row with a discrete entry out of range, and a description of the fault."""
        for name in filter(batch.__contains__, self.ranges):
            low, end = self.ranges[name]
            outside = (batch[name] < convert(low, int)) | (batch[name] >= convert(end, int))
            if any_of(outside):
                row = int(np.argwhere(outside.tolist())[0, 0])
                return row, f"{name!r} is {np.array(batch[name][row].tolist())}, which is not in {self.leaves[name]}"
        return None

    def stack(self, values: list[Any]) -> Arrays:
        """Stack single values into one flat batch."""
        flat = {}
        for name, keys in self.keys.items():
            parts = values
            for key in keys:  # a level at a time is faster than `entry` for each value
                parts = [part[key] for part in parts]
            flat[name] = np.array(parts, self.dtypes[name]).reshape(len(values), *shape_of(self.leaves[name]))
        return flat

    def unflatten(self, flat: Mapping[str, Array], convert: Convert = np.asarray) -> Any:
        return _build(self._template, flat, convert)

    def _template_of(self, space: Space, keys: tuple) -> Template:
        if isinstance(space, Dict):
            return {key: self._template_of(child, (*keys, key)) for key, child in space.items()}
        if isinstance(space, Tuple):
            return [self._template_of(child, (*keys, key)) for key, child in enumerate(space)]
        return Leaf(self._name(keys), space.dtype, isinstance(space, Discrete), space.shape)

    def _name(self, keys: tuple) -> str:
        return "/".join(map(str, keys)) if keys else self.root


class Spec(NamedTuple):
    """The spaces of one policy. An env's spec sets only `observation` and `action`."""

    observation: Space | Any  # None, like `action`, for a critic that has no actor
    action: Space | Any
    state: Dict | None = None  # further entries, which only the critic sees
    ids: int = 0  # the number of agents, if the policy is told which one it acts for
    has_critic: bool = True

    def extra_inputs(self, for_critic: bool) -> Dict | None:
        """Return what the actor or the critic sees beside the observation."""
        entries = list(self.state.items()) if for_critic and self.state else []
        if self.ids:
            entries.append((AGENT_ID, Discrete(self.ids)))
        return Dict(entries) if entries else None

    @property
    def leaves(self) -> dict[str, Space]:
        """The space of each entry that the actor or the critic sees, by path."""
        spaces = [space for space in (self.observation, self.extra_inputs(for_critic=True)) if space is not None]
        return {name: leaf for space in spaces for name, leaf in Layout(space, "obs").leaves.items()}

    @property
    def has_text(self) -> bool:
        return any(name.endswith(WORDS_KEY) for name in self.leaves)

    @property
    def env_spec(self) -> "Spec":
        """The spaces that the whole policy acts on."""
        return self

    @property
    def teams(self) -> Mapping[str, list[str]]:
        """The agents of each actor-critic. A single agent has no name."""
        return {}

    @property
    def is_turn_based(self) -> bool:
        return False

    @property
    def streams(self) -> dict[str, tuple["Spec", int]]:
        """Each actor-critic's spaces, and how many streams it has for each env."""
        return {"": (self, 1)}

    def agent_returns(self, last_info: Mapping[str, Any]) -> list[float]:
        """Return each agent's part of an episode's return. A single agent has none."""
        return []

    def partial_returns(self, last_info: Mapping[str, Any]) -> dict[str, float]:
        """Return each team's part of an episode's return. A single agent has none."""
        return {}

    def steps_per_stream(self, env_steps: int) -> int:
        """Return how many steps each stream gets from this many env steps. They differ only in a turn-based game."""
        return env_steps

    def for_env(self, env: "Spec") -> "Spec":
        """Return the spec that the same settings give for an env with these spaces."""
        return env.hiding(list(self.state or ()))

    def described(self) -> dict[str, object]:
        """Return the parts by the names that a message gives them."""
        spaces = {"observations": self.observation, "actions": self.action}
        return {"the agents": "[one]", "data.critic_keys": list(self.state or ()), **spaces}

    def hiding(self, keys: Sequence[str]) -> "Spec":
        """Return the spec with those entries of a Dict observation moved to the critic's state."""
        entries = list(self.observation.items()) if isinstance(self.observation, Dict) else []
        if not (hidden := [(key, space) for key, space in entries if key in keys]):
            return self
        if len(hidden) == len(entries):
            raise BadInput("data.critic_keys leaves nothing of the observation for the actor to see.")
        seen = Dict([(key, space) for key, space in entries if key not in keys])
        return self._replace(observation=seen, state=Dict(hidden))

    def to_dict(self) -> dict[str, Any]:
        return {name: _to_data(part) for name, part in self._asdict().items()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Spec":
        return cls(**{name: _from_data(part) for name, part in data.items()})

    def __str__(self) -> str:
        state = "" if self.state is None else f", the state {self.state}"
        return " ".join(f"observations {self.observation}{state} and actions {self.action}".split())


def shape_of(leaf: Space) -> tuple[int, ...]:
    return leaf.shape or ()


def choices_of(leaf: Space) -> list[int]:
    """Return the number of choices for each element of a Discrete or MultiDiscrete, and [] for any other space."""
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec.flatten().tolist()
    return [int(leaf.n)] if isinstance(leaf, Discrete) else []


def width_of(leaf: Space) -> int:
    """Return a space's width as a network's input: its one-hot size if it is discrete, and otherwise its size."""
    return sum(choices_of(leaf)) or math.prod(shape_of(leaf))


def differences(given: Mapping[str, Space], wanted: Mapping[str, Space], whose: str) -> Iterator[str]:
    """Describe how some leaves differ from those of `whose`, in words that follow "the observation"."""
    if given.keys() != wanted.keys():
        yield f"has the entries {', '.join(given)}, but that of {whose} has {', '.join(wanted)}."
    for name, space in wanted.items():
        if given[name] != space:
            found, expected = (" ".join(str(each).split()) for each in (given[name], space))
            bounds = ": the bounds differ" if isinstance(space, Box) and found == expected else ""
            yield f"{name!r} is {found}, but that of {whose} is {expected}{bounds}."


def _build(template: Template, flat: Mapping[str, Array], convert: Convert) -> Any:
    if isinstance(template, Leaf):
        array = convert(flat[template.path], template.dtype)
        return array[()] if template.is_discrete and not array.ndim else array  # a single Discrete value is a scalar
    if isinstance(template, dict):
        return {key: _build(child, flat, convert) for key, child in template.items()}
    return tuple(_build(child, flat, convert) for child in template)


def _exact_copy(template: Template, value: Any) -> Any:
    """Copy a value that already has its space's form, which is much faster than converting it. Else return None."""
    if isinstance(template, Leaf):
        _, dtype, is_discrete, shape = template
        if is_discrete:
            if dtype is not None and type(value) is dtype.type:
                return value
            return np.int64(value) if type(value) is int and dtype == np.int64 and abs(value) < 2**63 else None
        return value.copy() if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape else None
    if isinstance(template, list) or type(value) is not dict:
        return None
    copy = {}
    for key, child in template.items():
        copy[key] = part = _exact_copy(child, value.get(key))
        if part is None:
            return None
    return copy


def is_text(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind in "US"  # also MiniGrid's mission, which is not a `Text`


def without(is_unwanted: Callable[[Space], bool], space: Space) -> Space:
    """Return the space without such entries, at any depth."""
    if is_unwanted(space):
        return Tuple([])  # an empty entry, so that the later ones of a Tuple keep their index
    if isinstance(space, Dict):
        return Dict([(key, without(is_unwanted, child)) for key, child in space.items() if not is_unwanted(child)])
    return Tuple(without(is_unwanted, child) for child in space) if isinstance(space, Tuple) else space


def children(space: Space) -> list[tuple[Any, Space]]:
    """Return the entries of a Dict or a Tuple, each after its key or index."""
    return list(space.items() if isinstance(space, Dict) else enumerate(space) if isinstance(space, Tuple) else ())


def map_children(function: Callable[[Space], Space], space: Dict | Tuple) -> Dict | Tuple:
    if isinstance(space, Dict):
        return Dict([(key, function(child)) for key, child in space.items()])
    return Tuple(map(function, space))


def leaf_spaces(space: Space, keys: tuple = ()) -> Iterator[tuple[tuple, Space]]:
    """Yield each space that is not a Dict or a Tuple, after the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        for key, child in children(space):
            yield from leaf_spaces(child, (*keys, key))
    else:
        yield keys, space


def _to_data(space: Any) -> Any:
    """Describe a space in data that a checkpoint can hold. Anything else, such as None, stays as it is."""
    match space:
        case Dict():
            return {"type": "Dict", "entries": [[key, _to_data(child)] for key, child in space.items()]}
        case Tuple():
            return {"type": "Tuple", "entries": [_to_data(child) for child in space]}
        case Discrete(n=n) | MultiDiscrete(nvec=n):
            kind = "Discrete" if isinstance(space, Discrete) else "MultiDiscrete"
            return {"type": kind, "n": n.tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}
        case MultiBinary():
            return {"type": "MultiBinary", "n": space.n}
        case Box():
            return {"type": "Box", "low": torch.tensor(space.low), "high": torch.tensor(space.high)}
    return space


def _from_data(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    match data["type"]:
        case "Dict":
            return Dict([(key, _from_data(child)) for key, child in data["entries"]])
        case "Tuple":
            return Tuple(map(_from_data, data["entries"]))
        case "Discrete" | "MultiDiscrete" as kind:
            return (Discrete if kind == "Discrete" else MultiDiscrete)(
                data["n"], start=data["start"], dtype=data["dtype"]
            )
        case "MultiBinary":
            return MultiBinary(data["n"])
        case "Box":
            low, high = data["low"].cpu().numpy(), data["high"].cpu().numpy()
            return Box(low, high, dtype=low.dtype)
    raise BadInput(f"The checkpoint holds an unknown kind of space: {data['type']!r}.")
