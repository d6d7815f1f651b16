"""Reading the entries of an env's info."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lit_ppo.support.errors import BadInput, choice

ALWAYS = {"cost": "sum"}  # recorded and logged without being asked for
SUCCESS = "success"
LAST_INFO = "lit_ppo/last_info"  # where `Adapter` puts an episode's last info, inside a tuple so that it is not stacked


def info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return one env's part of a vector env's info, where the mask `_key` says which envs gave `key`."""
    if LAST_INFO in info:
        return info[LAST_INFO][index][0]
    row: dict[str, Any] = {}
    for key, values in info.items():
        is_mask = str(key).startswith("_") and str(key)[1:] in info
        if is_mask or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(values, dict):
            row[key] = info_of(values, index)
        elif isinstance(values, np.ndarray | Tensor) and values.ndim:
            row[key] = values[[index]][0]  # a copy, since the env may reuse the array
        else:
            row[key] = values
    return row


def check_info_keys(keys: Any) -> dict[str, str]:
    """Return how each entry is reduced over an episode, from a list of keys or from such a mapping."""
    keys = [keys] if isinstance(keys, str) else keys or ()
    reductions = dict(keys) if isinstance(keys, Mapping) else dict.fromkeys(keys, "last")
    for key, reduction in reductions.items():
        if not isinstance(key, str) or key in ("return", "length", "action_mask"):
            raise BadInput(f"data.info_keys cannot hold {key!r}: keys are text, and not return, length or action_mask.")
        reductions[key] = choice(f"data.info_keys.{key}", reduction or "last", ("last", "sum", "mean"))
    return reductions | ALWAYS


def numbers_in(info: Mapping[str, Any], keys: Iterable[str], whose: int | str) -> dict[str, Any]:
    return {key: one_number(info[key], key, whose) for key in keys if key in info}


def one_number(value: Any, name: str, whose: int | str) -> float:
    """Return the value as a float, or refuse it. `whose` is an env's index, or an agent's name."""
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError) as error:
        source = f"env {whose}" if isinstance(whose, int) else f"the agent {whose!r}"
        raise BadInput(f"data.env: {source} gave the {name} {value!r}, which is not one number.") from error


def success_of(info: Mapping[str, Any]) -> float | None:
    """Read `is_success` or `success`. They are logged unasked, so one that is not a number is ignored."""
    for key in ("is_success", SUCCESS):
        value = info.get(key)
        if isinstance(value, np.ndarray | np.generic | Tensor) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value)
    return None
