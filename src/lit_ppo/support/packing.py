"""Turning users' values into data that `torch.load(weights_only=True)` accepts, and back into the same types."""

import inspect
import io
import logging
import pickle
import random
import socket
import sys
import threading
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from lit_ppo.types import Batch, Segment, SignalTargets, Step

log = logging.getLogger(__name__)

SCALARS = (type(None), bool, int, float, str, bytes)
CONTAINERS = (list, tuple, set, frozenset, deque, dict, Counter, OrderedDict, defaultdict, torch.Size)
GENERATORS = (random.Random, np.random.RandomState, torch.Generator)
# These hold no state of a run, or are saved elsewhere. Loading keeps whatever object is in their place.
LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event, threading.Semaphore)
FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper, socket.socket)
HANDLES = (*LOCKS, *FILES, threading.Thread, Space, VectorEnv, logging.Logger, nn.Parameter)
KNOWN = (*SCALARS, *CONTAINERS, *GENERATORS, SimpleNamespace, Step, Segment, SignalTargets, Batch)
NOT_STORED = ("kept", "opaque", "iterator", "cycle")  # the kinds of which `pack` only notes what they are
LIBRARIES = {"lit_ppo", "torch", "torchmetrics", "pytorch_lightning", "lightning_fabric", *sys.stdlib_module_names}


class NotData(Exception):
    """Raised for a value that cannot be rebuilt. The message is its type's name."""


class Need(NamedTuple):
    """What a packed value does not hold, so that `unpack` has to find it: a class, or an object itself."""

    kind: str  # "class", the "factory" of a defaultdict, or one of NOT_STORED
    name: str  # of the type
    content: Any = None  # what tells one such object from another


def is_scalar(value: Any) -> bool:
    return type(value) in SCALARS and value != b""  # pickle writes b"" as a call, which `weights_only` refuses


def classes_near(owners: Iterable[object]) -> dict[str, type]:
    """Return the types that a checkpoint may name: the standard ones, and those in the files of the users' classes."""
    files = {cls.__module__ for owner in owners for cls in type(owner).__mro__} & sys.modules.keys()
    users = sorted(name for name in files if name.partition(".")[0] not in LIBRARIES)
    classes = [value for name in users for value in vars(sys.modules[name]).values() if isinstance(value, type)]
    return {cls.__name__: cls for cls in (*KNOWN, *classes)}


def pack(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """Return a scalar as it is, and anything else as its kind, its type's name and its content."""
    if is_scalar(value):
        return value
    name = type(value).__name__
    if id(value) in inside:  # it refers to itself
        return ["cycle", name, None]
    each = partial(pack, inside=(*inside, id(value)))
    match value:
        case dict():
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return ["dict", name, [[[each(key), each(item)] for key, item in value.items()], factory]]
        case _ if isinstance(value, (*CONTAINERS, bytes)):
            return ["items", name, [[each(item) for item in value], getattr(value, "maxlen", None)]]
        case _ if isinstance(value, HANDLES):
            return ["kept", name, None]
        case _ if isinstance(value, type | ModuleType | partial) or inspect.isroutine(value):
            return ["kept", name, _label(value)]
        case Tensor():
            return ["tensor", name, [value.detach().to("cpu", copy=True), value.is_cpu]]
        case np.ndarray() | np.generic() if value.dtype.char in "?bBhHiIlLqefd" and value.dtype.isnative:
            return ["array", name, torch.from_numpy(np.array(value))]
        case np.ndarray() | np.generic() if not value.dtype.hasobject:  # of a dtype that torch lacks, such as text
            np.save(file := io.BytesIO(), value)
            return ["npy", name, file.getvalue()]
        case torch.dtype():
            return ["dtype", name, str(value).removeprefix("torch.")]
        case datetime():
            return ["time", name, value.isoformat()]
        case complex():
            return ["complex", name, [value.real, value.imag]]
        case PurePath():
            return ["path", name, str(value)]
        case float():
            return float(value)
        case torch.device():
            return ["device", name, value.type == "cpu"]
        case Enum():
            return ["member", name, value.name]
        case np.random.Generator():
            return ["bits", name, each(value.bit_generator.state)]
        case random.Random() | np.random.RandomState() | torch.Generator():
            return [
                "generator",
                name,
                each(value.getstate() if isinstance(value, random.Random) else value.get_state()),
            ]
        case _ if hasattr(value, "load_state_dict") and hasattr(value, "state_dict"):
            return ["object", name, each(value.state_dict())]
        case Iterator():
            return ["iterator", name, None]
        case _ if not isinstance(value, SCALARS) and (fields := _fields_of(value)) is not None:
            return ["fields", name, each(fields)]
    return ["opaque", name, _checksum(value)]


def needs_of(packed: Any) -> Iterator[Need]:
    """Yield all that `unpack` will have to find."""
    if not isinstance(packed, list):
        return
    kind, name, content = packed
    if kind in (*NOT_STORED, "unchecked"):
        yield Need(kind, name, None if kind == "unchecked" else content)
    elif kind in ("dict", "items", "member", "generator", "object", "fields"):
        yield Need("class", name)
    if kind == "dict":
        pairs, factory = content
        yield from [Need("factory", factory)] if factory else []
        yield from (need for pair in pairs for part in pair for need in needs_of(part))
    elif kind == "items":
        yield from (need for item in content[0] for need in needs_of(item))
    elif kind in ("object", "fields"):
        yield from needs_of(content)


def first_obstacle(packed: Any, classes: Container[str], at_start: Container[Need] = ()) -> str | None:
    """Return the name of a type that keeps the value from being restored, if there is one.

    `at_start` are the needs of the value that a new run starts with, since a resume finds those objects in place.
    """
    for need in needs_of(packed):
        is_handle = need.kind == "kept" and need.content is None
        is_in_place = need in at_start and need.kind not in ("iterator", "cycle")
        if not (is_handle or is_in_place or (need.kind in ("class", "factory") and need.name in classes)):
            return need.name
    return None


def unpack(
    packed: Any, current: Any = None, device: torch.device | str = "cpu", classes: Mapping[str, type] | None = None
) -> Any:
    """Invert `pack`. Nothing is imported: a type must be a standard one, one of `classes`, or that of `current`.

    `current` is the value that is being replaced. An object there is restored in place.
    """
    if not isinstance(packed, list):
        return packed
    kind, name, content = packed
    classes = classes or {cls.__name__: cls for cls in KNOWN}
    each = partial(unpack, device=device, classes=classes)
    match kind:
        case "kept" if content is None:
            return current
        case "unchecked":  # of format 1 or 2, which saved what it could and left the rest out on a resume
            try:
                return each(content, current)
            except NotData as problem:
                log.warning(f"{name} is not restored, since the checkpoint cannot rebuild its {problem}.")
                return current
        case "tensor":
            return content[0].to("cpu" if content[1] else device, copy=True)
        case "array" | "npy":
            array = content.numpy(force=True).copy() if kind == "array" else np.load(io.BytesIO(content))
            return array if name == "ndarray" else array[()]
        case "dtype" if isinstance(dtype := getattr(torch, content), torch.dtype):
            return dtype
        case "time":
            return datetime.fromisoformat(content)
        case "complex":
            return complex(*content)
        case "path":
            return (PurePath if name.startswith("Pure") else Path)(content)
        case "device":
            return torch.device("cpu" if content else device)
        case "bits":
            state = each(content)
            kinds = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
            current = current or np.random.Generator(_built(kinds[state["bit_generator"]]))
            current.bit_generator.state = state
            return current

    current = current if type(current).__name__ == name else None
    cls: Any = classes.get(name) if current is None else type(current)
    if cls is None or (kind in NOT_STORED and current is None):
        raise NotData(name)
    if kind == "kept" and _label(current).partition("(")[0] != content.partition("(")[0]:
        raise NotData(name)
    match kind:
        case "member":
            return cls[content]
        case "generator":
            current = current or cls()
            (current.setstate if isinstance(current, random.Random) else current.set_state)(each(content))
        case "object":
            current = _built(cls) if current is None else current
            current.load_state_dict(each(content, current.state_dict()))
        case "fields":
            current = cls.__new__(cls) if current is None else current
            for field, item in each(content, _fields_of(current)).items():
                if field in getattr(current, "__dict__", ()) or not hasattr(cls, field):
                    vars(current)[field] = item
                else:
                    object.__setattr__(current, field, item)  # a slot, or a field with a default; it may be frozen
        case "dict":
            pairs, factory = content
            if factory and (factory := getattr(current, "default_factory", None) or classes.get(factory)) is None:
                raise NotData(name)
            old = current or {}
            current = cls(factory) if factory else _built(cls)
            for key, item in ((each(key), item) for key, item in pairs):
                current[key] = each(item, old[key] if key in old else factory and factory())
        case "items":
            old = iter(current or ())
            items = [each(item, next(old, None)) for item in content[0]]
            if hasattr(cls, "_make"):  # a named tuple, which may have gained fields that have defaults
                return cls._make(items + [cls._field_defaults[field] for field in cls._fields[len(items) :]])
            return cls(items, content[1]) if cls is deque else cls(items)
    return current


def _fields_of(value: Any) -> dict[str, Any] | None:
    """Return an object's attributes, those in slots too. It is None for an object that keeps its state in C."""
    classes = type(value).__mro__
    if not hasattr(value, "__dict__") and not all("__slots__" in vars(cls) for cls in classes[:-1]):
        return None
    members = (item for cls in classes if "__slots__" in vars(cls) for item in vars(cls).items())
    slots = [name for name, member in members if inspect.ismemberdescriptor(member) and hasattr(value, name)]
    return getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in slots}


def _label(function: Any) -> str:
    """Return its name and the data that it has captured, so that one which holds other data counts as changed."""
    if isinstance(function, partial):
        function, captured = function.func, [*function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        captured = [*(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is not set yet
                captured.append(cell.cell_contents)
    else:
        captured = []
    data = [_checksum(item) for item in captured if isinstance(item, int | float | list | dict | np.ndarray)]
    return f"{getattr(function, '__name__', '')}{tuple(data) or ''}"


def _checksum(value: Any) -> int | None:
    """Return a number that changes with the value. What cannot be pickled, such as a connection, has none."""
    try:
        return zlib.crc32(pickle.dumps(value))
    except Exception:  # each type refuses in its own way
        return None


def _built(cls: type) -> Any:
    try:
        return cls()
    except TypeError as error:  # its constructor needs arguments
        raise NotData(cls.__name__) from error
