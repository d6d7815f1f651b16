"""Turning users' values into data that `torch.load(weights_only=True)` accepts, and back into the same types."""

import inspect
import io
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from logging import Logger
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from lit_ppo.core.types import Batch, Segment, SignalTargets, Step

SCALARS = (type(None), bool, int, float, str, bytes)
CONTAINERS = (list, tuple, set, frozenset, deque, dict, Counter, OrderedDict, defaultdict, torch.Size)
GENERATORS = (random.Random, np.random.RandomState, torch.Generator)
# These types hold no state, or are saved elsewhere. They are not stored, and loading keeps the existing object.
KEPT = (type, partial, ModuleType, Space, VectorEnv, Logger, np.dtype, torch.dtype, range, nn.Parameter)
KNOWN = (*SCALARS, *CONTAINERS, *GENERATORS, SimpleNamespace, Step, Segment, SignalTargets, Batch)
LIBRARIES = {"lit_ppo", "torch", "torchmetrics", "pytorch_lightning", "lightning_fabric", *sys.stdlib_module_names}


class NotData(Exception):
    """Raised for a value that cannot be saved or rebuilt, such as an open file. The message is its type's name."""


def is_scalar(value: Any) -> bool:
    return type(value) in SCALARS and value != b""  # pickle writes b"" as a call, which `weights_only` refuses


def classes_near(owners: Iterable[object]) -> dict[str, type]:
    """Return the types that a checkpoint may name: the standard ones, and those in the files of the users' classes."""
    files = {cls.__module__ for owner in owners for cls in type(owner).__mro__} & sys.modules.keys()
    own = sorted(name for name in files if name.partition(".")[0] not in LIBRARIES)
    classes = [value for name in own for value in vars(sys.modules[name]).values() if isinstance(value, type)]
    return {cls.__name__: cls for cls in (*KNOWN, *classes)}


def pack(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """Return a scalar as it is, and anything else as its kind, its type's name and its content."""
    if is_scalar(value):
        return value
    name = type(value).__name__
    if id(value) in inside:  # it refers to itself
        raise NotData(name)
    each = partial(pack, inside=(*inside, id(value)))
    match value:
        case dict():
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return ["dict", name, [[[each(key), each(item)] for key, item in value.items()], factory]]
        case _ if isinstance(value, (*CONTAINERS, bytes)):
            return ["items", name, [[each(item) for item in value], getattr(value, "maxlen", None)]]
        case _ if isinstance(value, KEPT) or inspect.isroutine(value):
            return ["kept", name, getattr(value, "__name__", None)]
        case Tensor():
            return ["tensor", name, [value.detach().to("cpu", copy=True), value.is_cpu]]
        case np.ndarray() | np.generic() if value.dtype.char in "?bBhHiIlLqefd" and value.dtype.isnative:
            return ["array", name, torch.from_numpy(np.array(value))]
        case np.ndarray() | np.generic() if not value.dtype.hasobject:  # of a dtype that torch lacks, such as text
            np.save(file := io.BytesIO(), value)
            return ["npy", name, file.getvalue()]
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
        case _ if hasattr(value, "load_state_dict"):
            return ["object", name, each(cast(Any, value).state_dict())]
        case _ if hasattr(value, "__dict__") and not isinstance(value, SCALARS):
            return ["fields", name, each(vars(value))]
    raise NotData(name)


def unpack(packed: Any, current: Any = None, device: Any = "cpu", classes: Mapping[str, type] | None = None) -> Any:
    """Invert `pack`. Nothing is imported: a type must be a standard one, one of `classes`, or that of `current`.

    `current` is the value that is being replaced. An object there is restored in place.
    """
    if not isinstance(packed, list):
        return packed
    kind, name, content = packed
    classes = classes or {own.__name__: own for own in KNOWN}
    each = partial(unpack, device=device, classes=classes)
    match kind:
        case "tensor":
            return content[0].to("cpu" if content[1] else device, copy=True)
        case "array" | "npy":
            array = content.numpy(force=True).copy() if kind == "array" else np.load(io.BytesIO(content))
            return array if name == "ndarray" else array[()]
        case "complex":
            return complex(*content)
        case "path":
            return (PurePath if name.startswith("Pure") else Path)(content)
        case "device":
            return torch.device("cpu" if content else device)
        case "bits":
            state, kinds = each(content), {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
            current = current or np.random.Generator(_built(kinds[state["bit_generator"]]))
            current.bit_generator.state = state
            return current

    current = current if type(current).__name__ == name else None
    cls: Any = classes.get(name) if current is None else type(current)
    if cls is None or (kind == "kept" and (current is None or getattr(current, "__name__", None) != content)):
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
            vars(current).update(each(content, vars(current)))
        case "dict":
            pairs, factory = content
            if factory and (factory := getattr(current, "default_factory", None) or classes.get(factory)) is None:
                raise NotData(name)
            old, current = current or {}, cls(factory) if factory else _built(cls)
            for key, item in ((each(key), item) for key, item in pairs):
                current[key] = each(item, old[key] if key in old else factory and factory())
        case "items":
            old = iter(current or ())
            items = [each(item, next(old, None)) for item in content[0]]
            return cls(items, content[1]) if cls is deque else getattr(cls, "_make", cls)(items)
    return current


def _built(cls: type) -> Any:
    try:
        return cls()
    except TypeError as error:  # its constructor needs arguments
        raise NotData(cls.__name__) from error
