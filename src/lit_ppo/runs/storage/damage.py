"""Telling a checkpoint that was edited, or is not one of ours, from a fault in the code that loads it."""

import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_ppo.runs.storage.migrations import FORMAT_VERSION
from lit_ppo.support.errors import BadInput, one_line

REQUIRED = {"policy", "state_dict", "model_class"}
MAPPINGS = ("policy", "state_dict", "data", "run", "loops", "callbacks", "outline", "datamodule_hyper_parameters")
TYPES = dict.fromkeys(MAPPINGS, dict) | {"optimizer_states": list, "lr_schedulers": list, "model_class": str}
LIBRARIES = {"lit_ppo", "torch", "numpy", "gymnasium", *sys.stdlib_module_names}


def check_format(checkpoint: object, name: str = "This file") -> None:
    if not isinstance(checkpoint, dict) or not isinstance(version := checkpoint.get("format_version"), int):
        raise BadInput(f"{name} is not a lit_ppo checkpoint.")
    if version > FORMAT_VERSION:
        raise BadInput(
            f"{name} has checkpoint format version {version}, which is newer than this lit_ppo reads "
            f"(version {FORMAT_VERSION}). Upgrade lit_ppo."
        )
    if missing := REQUIRED - checkpoint.keys():
        raise BadInput(f"{name} is not a whole lit_ppo checkpoint: it lacks {' and '.join(sorted(missing))}.")
    for key in sorted(TYPES.keys() & checkpoint.keys()):
        if not isinstance(checkpoint[key], TYPES[key]):
            raise BadInput(f"{name} is damaged: its entry {key} is not a {TYPES[key].__name__}.")


def outline(checkpoint: dict[str, Any]) -> dict[str, int]:
    """Return a checksum of each entry's keys, types and shapes. Its values do not count."""
    return {key: zlib.crc32(_shape(entry).encode()) for key, entry in checkpoint.items() if key != "outline"}


def check_outline(checkpoint: dict[str, Any], path: Path, policy_only: bool) -> None:
    """Refuse a checkpoint whose structure was edited. Loading it could fail at any point, or silently lose state."""
    saved, now = checkpoint.get("outline", {}), outline(checkpoint)
    for key in saved:
        if now.get(key) != saved[key] and (key == "state_dict" or not policy_only):
            raise BadInput(
                f"{path} was edited: something in its entry {key} was added, removed or retyped. If that was "
                "intended, remove its entry outline too."
            )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the checkpoint for an error in the block, unless it came through the user's own code."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.partition(".")[0] not in LIBRARIES for module in modules):
            raise
        raise BadInput(f"{path} is damaged, or does not fit the code that loads it ({one_line(error)}).") from error


def _shape(node: Any) -> str:
    if isinstance(node, dict):
        return f"{{{','.join(sorted(f'{key!r}:{_shape(child)}' for key, child in node.items()))}}}"
    if isinstance(node, list | tuple):
        return f"[{','.join(map(_shape, node))}]"
    return f"{node.dtype}{tuple(node.shape)}" if isinstance(node, Tensor) else type(node).__name__
