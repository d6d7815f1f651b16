"""Gymnasium spaces as flat dicts by path, and as plain data.

A plain space has one entry, named by `root` ("obs" or "action"). A Dict or Tuple has one for each leaf: "arm/angle".
Text in an observation is left out.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from lit_ppo.support.errors import BadInput, one_line

Arrays = dict[str, np.ndarray]
Convert = Callable[[Any, Any], Any]  # a value and a NumPy dtype to an array

AGENT_ID = "@id"

# torch can hold these but hardly compute with them.
WIDER = {np.dtype(narrow): np.dtype(wide) for narrow, wide in (("u2", "i4"), ("u4", "i8"), ("u8", "f8"))}


class Layout:
    """Converts a space's values, single or batched, to and from flat dicts of arrays."""

    def __init__(self, space: Space, root: str) -> None:
        self.root = root
        self.left_out = [self._name(keys) for keys, leaf in _leaves(space) if root == "obs" and _is_text(leaf)]
        self.space = _without_text(space) if self.left_out else space
        found = list(_leaves(self.space))
        self._keys = {self._name(keys): keys for keys, _ in found}
        self.leaves = {self._name(keys): leaf for keys, leaf in found}
        if not found or len(self.leaves) < len(found):
            raise BadInput(f"The {root} space {space} needs an entry that is not text, and no two with one path.")
        self._form = self._form_of(self.space, ())
        self.dtypes: dict[str, np.dtype] = {}
        self._ranges: dict[str, tuple[Any, Any]] = {}
        for name, leaf in self.leaves.items():
            if leaf.shape is None or leaf.dtype is None or leaf.dtype.kind not in "biuf" or leaf.dtype.itemsize > 8:
                raise BadInput(f"The {root} space holds a {type(leaf).__name__} at {name!r}, which is not supported.")
            self.dtypes[name] = WIDER.get(leaf.dtype, leaf.dtype)
            if isinstance(leaf, Discrete | MultiDiscrete):
                self._ranges[name] = (leaf.start, leaf.start + np.reshape(choices_of(leaf), leaf.shape))

    def flatten(self, value: Any, convert: Convert = np.asarray) -> Arrays:
        flat = {}
        for name, keys in self._keys.items():
            leaf = value
            for key in keys:
                leaf = leaf[key]
            flat[name] = convert(leaf, self.dtypes[name])
        return flat

    def flatten_one(self, value: Any) -> Arrays:
        """A single value, refused unless it has the space's entries and shapes."""
        try:
            flat = self.flatten(value)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise BadInput(f"the {self.root} does not have the form of {self.space} ({one_line(error)}).") from error
        for name, leaf in self.leaves.items():
            if flat[name].shape != leaf.shape:
                raise BadInput(f"{name!r} has shape {flat[name].shape}, but its space has shape {leaf.shape}.")
            if flat[name].dtype.kind in "iu" and flat[name].itemsize < 8:  # a cast would turn 300 into 44
                given = np.asarray(reduce(getitem, self._keys[name], value))
                if given.dtype != flat[name].dtype and len(lost := given[~(np.abs(given - flat[name]) < 1)]):
                    raise BadInput(f"{name!r} holds {lost[0]}, which does not fit its space's {leaf.dtype}.")
        return flat

    def is_in(self, value: Any) -> bool:
        """Whether `value` has all of the space's entries."""
        try:
            for keys in self._keys.values():
                reduce(getitem, keys, value)
        except (LookupError, TypeError):
            return False
        return True

    def find_out_of_range(self, batch: Arrays, convert: Convert = np.asarray) -> tuple[int, str] | None:
        """The first row with a Discrete or MultiDiscrete entry outside its space, and what is wrong with it."""
        for name, (low, end) in self._ranges.items():
            outside = (batch[name] < convert(low, int)) | (batch[name] >= convert(end, int))
            if outside.any():
                row = int(np.argwhere(outside.tolist())[0, 0])
                return row, f"{name!r} is {np.array(batch[name][row].tolist())}, which is not in {self.leaves[name]}"
        return None

    def stack(self, values: list[Any]) -> Arrays:
        """Single values as one flat batch."""
        flats = [self.flatten(value) for value in values]
        return {
            name: np.array([flat[name] for flat in flats], self.dtypes[name]).reshape(len(values), *shape_of(leaf))
            for name, leaf in self.leaves.items()
        }

    def unflatten(self, flat: Mapping[str, Any], convert: Convert = np.asarray) -> Any:
        return _build(self._form, flat, convert)

    def _form_of(self, space: Space, keys: tuple) -> Any:
        """Dicts and lists of (path, dtype, whether it is Discrete). Asking the spaces at each step would be slow."""
        if isinstance(space, Dict):
            return {key: self._form_of(child, (*keys, key)) for key, child in space.items()}
        if isinstance(space, Tuple):
            return [self._form_of(child, (*keys, key)) for key, child in enumerate(space)]
        return self._name(keys), space.dtype, isinstance(space, Discrete)

    def _name(self, keys: tuple) -> str:
        return "/".join(map(str, keys)) if keys else self.root


class Spec(NamedTuple):
    """The spaces of one policy. An env's has just the first two."""

    observation: Space | Any  # None, like `action`, for a critic that has no actor
    action: Space | Any
    state: Dict | None = None  # further entries, which only the critic sees
    ids: int = 0  # if it is told which agent it acts for, how many there are
    has_critic: bool = True

    def extra_inputs(self, for_critic: bool) -> Dict | None:
        """What the actor or the critic sees beside the observation."""
        entries = list(self.state.items()) if for_critic and self.state else []
        if self.ids:
            entries.append((AGENT_ID, Discrete(self.ids)))
        return Dict(entries) if entries else None

    @property
    def leaves(self) -> dict[str, Space]:
        """Of everything that either sees, by path."""
        spaces = [space for space in (self.observation, self.extra_inputs(for_critic=True)) if space is not None]
        return {name: leaf for space in spaces for name, leaf in Layout(space, "obs").leaves.items()}

    @property
    def env_spec(self) -> "Spec":
        """The spaces that the whole policy acts on."""
        return self

    @property
    def streams(self) -> dict[str, tuple["Spec", int]]:
        """Each actor-critic's spaces, and how many streams it has for each env."""
        return {"": (self, 1)}

    def partial_returns(self, last_info: Mapping[str, Any]) -> dict[str, float]:
        """Return each actor-critic's share of an episode's return, if there are several."""
        return {}

    def hiding(self, keys: Sequence[str]) -> "Spec":
        """With those entries of a Dict observation moved to the state."""
        entries = list(self.observation.items()) if isinstance(self.observation, Dict) else []
        if not (hidden := [(key, space) for key, space in entries if key in keys]):
            return self
        if len(hidden) == len(entries):
            raise BadInput("data.critic_keys leaves nothing of the observation for the actor to see.")
        seen = Dict([(key, space) for key, space in entries if key not in keys])
        return self._replace(observation=seen, state=Dict(hidden))

    def to_dict(self) -> dict[str, Any]:
        return {
            name: _space_to_dict(part) if isinstance(part, Space) else part for name, part in self._asdict().items()
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Spec":
        fields: dict[str, Any] = {
            name: _space_from_dict(part) if isinstance(part, dict) else part for name, part in data.items()
        }
        return cls(**fields)

    def __str__(self) -> str:
        state = "" if self.state is None else f", the state {self.state}"
        return " ".join(f"observations {self.observation}{state} and actions {self.action}".split())


def shape_of(leaf: Space) -> tuple[int, ...]:
    return leaf.shape or ()


def choices_of(leaf: Space) -> list[int]:
    """How many values each number of a Discrete or MultiDiscrete can take. Other spaces have no choices."""
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec.flatten().tolist()
    return [int(leaf.n)] if isinstance(leaf, Discrete) else []


def width_of(leaf: Space) -> int:
    """How many numbers a network takes or gives for it: one for each choice, or else for each element."""
    return sum(choices_of(leaf)) or math.prod(shape_of(leaf))


def _build(form: Any, flat: Mapping[str, Any], convert: Convert) -> Any:
    if type(form) is dict:
        return {key: _build(child, flat, convert) for key, child in form.items()}
    if type(form) is list:
        return tuple(_build(child, flat, convert) for child in form)
    name, dtype, is_discrete = form
    array = convert(flat[name], dtype)
    return array[()] if is_discrete else array  # a single Discrete value is a scalar


def _is_text(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind in "US"  # also MiniGrid's mission, which is no `Text`


def _without_text(space: Space) -> Space:
    if isinstance(space, Dict):
        return Dict([(key, _without_text(child)) for key, child in space.items() if not _is_text(child)])
    if isinstance(space, Tuple):
        return Tuple(map(_without_text, space))
    return Tuple([]) if _is_text(space) else space  # an empty entry, so that the later ones keep their index


def _leaves(space: Space, keys: tuple = ()) -> Iterator[tuple[tuple, Space]]:
    if isinstance(space, Dict | Tuple):
        for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from _leaves(child, (*keys, key))
    else:
        yield keys, space


def _space_to_dict(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "entries": [[key, _space_to_dict(child)] for key, child in space.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "entries": [_space_to_dict(child) for child in space]}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "n": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": str(space.dtype),
        }
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    assert isinstance(space, Box), "the networks refuse every other space"
    return {"type": "Box", "low": torch.tensor(space.low), "high": torch.tensor(space.high)}


def _space_from_dict(data: dict[str, Any]) -> Space:
    match data["type"]:
        case "Dict":
            return Dict([(key, _space_from_dict(child)) for key, child in data["entries"]])
        case "Tuple":
            return Tuple(_space_from_dict(child) for child in data["entries"])
        case "Discrete":
            return Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiBinary":
            return MultiBinary(data["n"])
        case "Box":
            low, high = data["low"].cpu().numpy(), data["high"].cpu().numpy()
            return Box(low, high, dtype=low.dtype)
    raise BadInput(f"The checkpoint holds an unknown kind of space: {data['type']!r}.")
