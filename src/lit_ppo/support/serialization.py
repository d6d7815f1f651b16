"""Turning values into what `torch.load(weights_only=True)` accepts."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lit_ppo.support.imports import with_current_paths


def to_serializable(value: Any) -> Any:
    """Convert `value` to dicts, lists, tensors, numbers and strings.

    Numeric arrays become tensors, and classes and functions their dotted path. Anything else is kept only as a name.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else to_serializable(value.tolist())
    if isinstance(value, np.generic):
        return to_serializable(value.item())
    if isinstance(value, Mapping):
        return {key if type(key) is int else str(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [to_serializable(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: to_serializable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return f"<{type(value).__name__}>"


def differs(a: Any, b: Any) -> bool:
    """Return `a != b` for config values, except that NaN equals itself, and a class's old path its new one."""
    return a != b and with_current_paths(repr(a)) != with_current_paths(repr(b))
