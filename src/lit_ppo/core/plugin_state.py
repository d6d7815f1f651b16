"""Saving and restoring what a plug-in holds on one rank, as data that `torch.load(weights_only=True)` accepts."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ppo.core.trees import map_tensors, tensors_in
from lit_ppo.core.types import Batch, Segment, SignalTargets, Step

SCALARS = (type(None), bool, int, float, str, bytes)
STANDARD = (list, tuple, set, frozenset, deque, dict, Counter, OrderedDict, defaultdict)
CONTAINERS: dict[str, Any] = {cls.__name__: cls for cls in (*STANDARD, Step, Segment, SignalTargets, Batch)}
NOT_STATE = {*vars(nn.Module()), "name", "policy", "roller", "_settings"}


class NotData(Exception):
    """Raised for a value that is not saved, such as a function or a space."""


class PluginState:
    """Saves a plug-in's buffers, and its attributes unless it chooses its own state with `get_extra_state`."""

    def __init__(self, plugin: Any, device: torch.device) -> None:
        self.plugin, self.device = plugin, device
        self.drop_unfinished = plugin.drop_unfinished

    def state_dict(self) -> dict[str, Any]:
        # Attributes that still have their first value are left out, so that a resume can change the settings.
        settings, attributes = vars(self.plugin).get("_settings", {}), _attributes(self.plugin).items()
        changed = {name: value for name, value in attributes if tensors_in(value) or settings.get(name, ...) != value}
        weights = dict(self.plugin.named_parameters(remove_duplicate=False))
        buffers = {name: value for name, value in self.plugin.state_dict().items() if name not in weights}
        return {"attributes": changed, "buffers": map_tensors(Tensor.cpu, buffers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.plugin.load_state_dict(state["buffers"], strict=False)
        for name, value in state["attributes"].items():
            setattr(self.plugin, name, _unpack(value, self.device, getattr(self.plugin, name, None)))


def remember_settings(plugin: nn.Module) -> None:
    """Note the attributes' present values, which are saved only if they change."""
    vars(plugin)["_settings"] = {name: value for name, value in _attributes(plugin).items() if not tensors_in(value)}


def _attributes(plugin: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if type(plugin).get_extra_state is nn.Module.get_extra_state:
        for name in sorted(vars(plugin).keys() - NOT_STATE):
            with suppress(NotData):
                found[name] = _pack_attribute(vars(plugin)[name])
    return found


def _pack_attribute(value: Any) -> Any:
    """Also take an object, such as a running mean. Only an attribute can be one, since it is restored in place."""
    if hasattr(value, "load_state_dict"):
        return ["object", value.state_dict()]
    if isinstance(value, random.Random):
        return ["python generator", _pack(value.getstate())]
    if type(value) not in CONTAINERS.values() and not isinstance(value, Tensor) and getattr(value, "__dict__", None):
        return ["fields", _pack(vars(value))]
    return _pack(value)


def _pack(value: Any) -> Any:
    """Return a scalar as it is, and anything else as its kind and its content."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Tensor):
        return ["tensor" if value.is_cpu else "device tensor", value.detach().to("cpu", copy=True)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if isinstance(value, np.ndarray) else "number", torch.from_numpy(np.array(value))]
    if isinstance(value, np.random.Generator):
        return ["numpy generator", _pack(value.bit_generator.state)]
    if isinstance(value, torch.Generator):
        return ["torch generator", value.get_state()]
    if type(value) not in CONTAINERS.values():
        raise NotData
    items = value.items() if isinstance(value, dict) else value
    return [type(value).__name__, [_pack(item) for item in items], getattr(value, "maxlen", None)]


def _unpack(packed: Any, device: torch.device, current: Any = None) -> Any:
    """Invert `_pack`. `current` is the attribute's present value, which supplies what data cannot, such as a class."""
    match packed:
        case ["tensor" | "device tensor" as kind, tensor]:
            return tensor.to("cpu" if kind == "tensor" else device, copy=True)
        case ["array" | "number" as kind, tensor]:
            return tensor.numpy(force=True).copy() if kind == "array" else tensor.numpy(force=True)[()]
        case ["object", state]:
            current.load_state_dict(state)
            return current
        case ["fields", fields]:
            getattr(current, "__dict__", {}).update(_unpack(fields, device))
            return current
        case ["python generator", state]:
            (current := current or random.Random()).setstate(_unpack(state, device))
            return current
        case ["numpy generator", state]:
            current = current or np.random.default_rng()
            current.bit_generator.state = _unpack(state, device)
            return current
        case ["torch generator", state]:
            return (current or torch.Generator()).set_state(state.cpu())
        case [kind, content, maxlen]:
            cls, items = CONTAINERS[kind], [_unpack(item, device) for item in content]
            if cls is defaultdict:
                return cls(getattr(current, "default_factory", None), items)
            if cls is deque:
                return cls(items, maxlen)
            return cls(dict(items)) if issubclass(cls, dict) else getattr(cls, "_make", cls)(items)
    return packed
