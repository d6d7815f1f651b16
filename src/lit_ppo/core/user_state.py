"""Keeping what users' hooks put in a checkpoint, such as arrays, in a form that loads with `weights_only=True`.

Each such value is replaced by `{PACKED: ...}`. The rest of the checkpoint stays as Lightning made it.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

import torch

from lit_ppo.core.packing import NotData, classes_near, is_scalar, pack, unpack
from lit_ppo.support.errors import one_line

log = logging.getLogger(__name__)

PACKED = "__packed__"
TORCH_TYPES = (torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device, torch.Size)
ABSENT = object()


def pack_state(checkpoint: dict[str, Any], owners: Iterable[object]) -> list[str]:
    """Change the checkpoint in place, and describe each value that cannot be rebuilt from it.

    A value's class must be a standard one, or one that the files of the `owners` define or import.
    """
    problems, classes = [], classes_near(owners)

    def packed(value: Any, path: tuple) -> Any:
        if is_scalar(value) or type(value) in TORCH_TYPES:
            return value
        content = ["kept", type(value).__name__, None]
        try:
            content = value[PACKED] if _is_packed(value) else pack(value)
            unpack(content, classes=classes)
        except Exception as error:  # whatever a class raises here must not cost the run its weights
            problems.append(
                f"{_name(path)} cannot be resumed, since {_reason(error)}. The weights and all else are saved. "
                "Keep numbers, text, arrays, containers or dataclasses there."
            )
        return {PACKED: content}

    checkpoint.update(_map(packed, checkpoint))
    return problems


def unpack_state(state: dict[str, Any], owners: Iterable[object], present: Callable[[], dict[str, Any]]) -> None:
    """Invert `pack_state`. `present` returns the state before the load, which supplies objects that were not saved."""
    classes = classes_near(owners)

    def unpacked(value: Any, path: tuple) -> Any:
        if not _is_packed(value) or path[:2] == ("data", "ranks"):  # each rank unpacks its own
            return value
        try:
            return unpack(value[PACKED], classes=classes)
        except Exception:  # the save has already warned of this
            current: Any = present()
        for key in path:
            current = dict(_children(current) or ()).get(key, ABSENT)
        try:
            return unpack(value[PACKED], current, classes=classes)
        except NotData as problem:
            log.warning(f"{_name(path)} is not restored, since {_reason(problem)}.")
            return current

    restored = _map(unpacked, state)
    state.clear()
    state.update(restored)


def _map(function: Callable[[Any, tuple], Any], node: Any, path: tuple = ()) -> Any:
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


def _is_packed(value: Any) -> bool:
    return type(value) is dict and PACKED in value


def _reason(error: Exception) -> str:
    return f"a checkpoint cannot rebuild its {error if isinstance(error, NotData) else f'value ({one_line(error)})'}"


def _name(path: tuple) -> str:
    return "checkpoint" + "".join(f"[{key!r}]" for key in path)
