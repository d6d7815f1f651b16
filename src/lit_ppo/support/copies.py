"""Copying the values that a config gives, since an env or a plug-in may change its arguments in place."""

from copy import copy
from typing import Any

import numpy as np
from torch import Tensor

LARGEST_ARRAY = 2**20  # in bytes. A larger one is a data set, of which each env should not hold its own


def own_copy(value: Any) -> Any:
    """Copy dicts, lists, sets and small arrays at any depth. Any other object, such as a connection, stays shared."""
    if isinstance(value, dict):
        copied = copy(value)
        for key, item in value.items():
            if (item_copy := own_copy(item)) is not item:  # a dict's subclass may be read-only
                copied[key] = item_copy
        return copied
    if type(value) in (list, tuple, set):
        return type(value)(map(own_copy, value))
    if type(value) is np.ndarray and value.nbytes <= LARGEST_ARRAY:
        return value.copy()
    if type(value) is Tensor and value.nbytes <= LARGEST_ARRAY and not (value.requires_grad or value.is_shared()):
        return value.clone()
    return value
