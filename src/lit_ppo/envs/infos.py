"""Taking a vector env's info apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

LAST_INFO = "lit_ppo/last_info"  # where `Adapter` puts an episode's last info, inside a tuple so that it is not stacked


def info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One env's part of a vector env's info, where the mask `_key` says which envs gave `key`."""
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
