"""Saving and restoring what users' hooks and plug-ins hold, in a form that loads with `weights_only=True`.

A value that would not load so is replaced by `{PACKED: ...}`. The rest of a checkpoint stays as Lightning made it.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.packing import Need, NotData, classes_near, first_obstacle, is_scalar, needs_of, pack, unpack
from lit_ppo.support.trees import map_tensors, tensors_in

PACKED = "__packed__"
TORCH_TYPES = (torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device, torch.Size)
ABSENT = object()

Keys = tuple[Hashable, ...]  # those that lead to a value

NOT_STATE = {*vars(nn.Module()), "name", "policy", "roller", "_settings"}


def pack_state(checkpoint: dict[str, Any], owners: Iterable[object], name: str = "checkpoint") -> list[str]:
    """Change the checkpoint in place, and describe each value that cannot be rebuilt from it.

    A value's class must be a standard one, or one that the files of the `owners` define or import.
    """
    problems = []
    classes = classes_near(owners)

    def packed(value: Any, path: Keys) -> Any:
        if is_scalar(value) or type(value) in TORCH_TYPES:
            return value
        content = value[PACKED] if _is_packed(value) else pack(value)
        needs = {*needs_of(content)}
        in_place = {need for need in needs if _is_function_or_handle(need, classes)}  # a new object has them too
        obstacle = first_obstacle(content, classes, in_place)
        if obstacle is None and not in_place:
            try:
                unpack(content, classes=classes)
            except Exception as error:  # such as a constructor that needs arguments
                obstacle = str(error) if isinstance(error, NotData) else f"value ({one_line(error)})"
        if obstacle is not None:
            problems.append(cannot_resume(_name(name, path), obstacle))
        return {PACKED: content}

    checkpoint.update(_map(packed, checkpoint))
    return problems


def cannot_resume(name: str, obstacle: str) -> str:
    return f"{name} could not be resumed, since a checkpoint cannot rebuild its {obstacle}."


def unpack_state(state: dict[str, Any], owners: Iterable[object], present: Callable[[], dict[str, Any]]) -> None:
    """Invert `pack_state`. `present` returns the state before the load, which supplies objects that were not saved."""
    classes = classes_near(owners)

    def unpacked(value: Any, path: Keys) -> Any:
        if not _is_packed(value) or path[:2] == ("data", "ranks"):  # each rank unpacks its own
            return value
        with suppress(NotData):
            if all(need.kind in ("class", "factory") for need in needs_of(value[PACKED])):
                return unpack(value[PACKED], classes=classes)
        current: Any = present()
        for key in path:
            current = dict(_children(current) or ()).get(key, ABSENT)
        if value[PACKED][0] == "kept":
            return current
        try:
            restored = unpack(value[PACKED], None if current is ABSENT else current, classes=classes)
            return current if restored is None else restored
        except NotData as problem:
            raise BadInput(
                f"{_name('checkpoint', path)} cannot be restored: its {problem} cannot be rebuilt."
            ) from None

    restored = _map(unpacked, state)
    state.clear()
    state.update(restored)


def _map(function: Callable[[Any, Keys], Any], node: Any, path: Keys = ()) -> Any:
    """Copy the plain containers, and apply `function` to everything else, with the keys that lead to it."""
    if (children := _children(node)) is None:
        return function(node, path)
    mapped = {key: _map(function, child, (*path, key)) for key, child in children}
    if not isinstance(node, dict):
        return type(node)(None if child is ABSENT else child for child in mapped.values())
    node = copy(node)  # which keeps the versions that torch notes on a `state_dict`
    node.clear()
    node.update({key: child for key, child in mapped.items() if child is not ABSENT})
    return node


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if type(node) in (dict, OrderedDict) and PACKED not in node and all(map(is_scalar, node)):
        return node.items()
    return enumerate(node) if type(node) in (list, tuple) else None


def _is_function_or_handle(need: Need, classes: dict[str, type]) -> bool:
    return need.kind == "kept" or (need.kind == "factory" and need.name not in classes)


def _is_packed(value: Any) -> bool:
    return type(value) is dict and PACKED in value


def _name(root: str, path: Keys) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


class PluginState:
    """Saves a plug-in's buffers, and its attributes unless it chooses its own state with `get_extra_state`."""

    def __init__(self, plugin: nn.Module, device: torch.device) -> None:
        self.plugin, self.device = plugin, device
        self.problems: list[str] = []  # what the last `state_dict` holds that a resume could not restore
        self._at_start: dict[str, set[Need]] = {}
        # These are saved in `PPO`'s own state_dict.
        self._weights = dict(plugin.named_parameters(remove_duplicate=False))

    def start(self) -> None:
        """Note what the plug-in holds before anything is restored. A resume will find the same objects in place."""
        self._at_start = {name: set(needs_of(packed)) for name, packed in packed_attributes(self.plugin).items()}

    def state_dict(self) -> dict[str, Any]:
        now = self.plugin.named_parameters(remove_duplicate=False)
        saved = {name for name, weight in now if weight is self._weights.get(name)}
        buffers = {name: value for name, value in self.plugin.state_dict().items() if name not in saved}
        self.problems = pack_state(buffers, [self.plugin], name=type(self.plugin).__name__)
        self.problems += self._unrestorable_attributes()
        return {"attributes": changed_attributes(self.plugin), "buffers": map_tensors(Tensor.cpu, buffers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        unpack_state(buffers := dict(state["buffers"]), [self.plugin], self.plugin.state_dict)
        self.plugin.load_state_dict(buffers, strict=False)
        restore_attributes(self.plugin, state["attributes"], self.device)

    def drop_unfinished(self) -> None:
        if hasattr(self.plugin, "drop_unfinished"):  # a loss term may be a plain module
            self.plugin.drop_unfinished()  # type: ignore[operator]

    def check_weights(self) -> None:
        """Refuse weights that were made after the fit began. A frozen copy, like a target network, may be replaced."""
        for name, weight in self.plugin.named_parameters():
            if name not in self._weights or (weight is not self._weights[name] and weight.grad is not None):
                raise BadInput(
                    f"{type(self.plugin).__name__} made its parameter {name} after the fit had started, so it would "
                    "be neither trained nor restored. Make it in the constructor or in setup."
                )

    def _unrestorable_attributes(self) -> list[str]:
        plugin, problems = self.plugin, []
        classes = classes_near([plugin])
        settings = vars(plugin).get("_settings", {})
        for name, packed in packed_attributes(plugin).items():
            at_start = self._at_start.get(name, set())
            may_have_moved = any(need.kind == "iterator" for need in at_start)  # there is no telling whether it has
            is_setting = not (tensors_in(packed) or settings.get(name, ...) != packed or may_have_moved)
            if not is_setting and (obstacle := first_obstacle(packed, classes, at_start)):
                problems.append(cannot_resume(f"{type(plugin).__name__}.{name}", obstacle))
        return problems


def remember_settings(plugin: nn.Module) -> None:
    """Record the attributes' initial values. A checkpoint holds only the attributes that have changed since."""
    packed = packed_attributes(plugin)
    vars(plugin)["_settings"] = {name: value for name, value in packed.items() if not tensors_in(value)}


def change_setting(owner: object, name: str, value: float) -> None:
    """Set a number that follows from the config, so that a plug-in does not save it as its own state."""
    setattr(owner, name, value)
    vars(owner).get("_settings", {})[name] = value


def changed_attributes(plugin: nn.Module) -> dict[str, Any]:
    """Return the attributes that changed or hold tensors. The rest are settings, which a resume may replace."""
    settings = vars(plugin).get("_settings", {})
    attributes = packed_attributes(plugin).items()
    changed = {name: value for name, value in attributes if tensors_in(value) or settings.get(name, ...) != value}
    return {name: value for name, value in changed.items() if not (isinstance(value, list) and value[0] == "kept")}


def restore_attributes(plugin: nn.Module, saved: dict[str, Any], device: torch.device | str = "cpu") -> None:
    by_name = classes_near([plugin])
    for name, value in saved.items():
        try:
            setattr(plugin, name, unpack(value, getattr(plugin, name, None), device, by_name))
        except NotData as problem:
            raise BadInput(
                f"{type(plugin).__name__}.{name} cannot be restored, since the checkpoint cannot rebuild its "
                f"{problem}. Make that in setup, or use --init_from to start a new run from the weights."
            ) from None


def fit_buffers(plugin: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Before a load, give a plug-in's buffers their saved shapes, since they may have grown or been added."""
    weights = dict(plugin.named_parameters(recurse=False, remove_duplicate=False))
    for name, saved in ((key.removeprefix(prefix), state[key]) for key in state if key.startswith(prefix)):
        if isinstance(saved, Tensor) and "." not in name and name not in (*weights, "_extra_state"):
            fit_buffer(plugin, name, saved)


def fit_buffer(owner: nn.Module, name: str, saved: Tensor) -> None:
    buffer = getattr(owner, name, None)
    if buffer is None or buffer.shape != saved.shape:
        owner.register_buffer(name, torch.empty_like(saved, device=getattr(buffer, "device", None)))


def packed_attributes(plugin: nn.Module) -> dict[str, Any]:
    if type(plugin).get_extra_state is not nn.Module.get_extra_state:
        return {}
    return {name: pack(vars(plugin)[name]) for name in sorted(vars(plugin).keys() - NOT_STATE)}
