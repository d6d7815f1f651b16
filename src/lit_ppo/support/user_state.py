"""Keeping what users' hooks put in a checkpoint, such as arrays, in a form that loads with `weights_only=True`.

Each such value is replaced by `{PACKED: ...}`. The rest of the checkpoint stays as Lightning made it.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import copy
from typing import Any

import torch

from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.packing import Need, NotData, classes_near, first_obstacle, is_scalar, needs_of, pack, unpack

PACKED = "__packed__"
TORCH_TYPES = (torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device, torch.Size)
ABSENT = object()

Keys = tuple[Hashable, ...]  # those that lead to a value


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
                obstacle = _obstacle_in(error)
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


def _obstacle_in(error: Exception) -> str:
    return str(error) if isinstance(error, NotData) else f"value ({one_line(error)})"


def _name(root: str, path: Keys) -> str:
    return root + "".join(f"[{key!r}]" for key in path)
