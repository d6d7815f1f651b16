"""Recording what a policy returns beside its action."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.support.errors import BadInput
from lit_ppo.types import Segment, Step, Tensors

RESERVED = frozenset(Segment._fields + Step._fields) - {"infos"}


class ExtrasRecorder:
    """Stacks each step's extras by path. The first step fixes their names, dtypes and shapes."""

    def __init__(self) -> None:
        self._layout: dict[str, tuple[Any, ...]] | None = None

    def flatten(self, extras: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return a checked copy, since a policy may reuse its buffers."""
        flat: dict[str, Any] = {}
        _copy_into(flat, extras or {}, "")
        layout = {name: (value.dtype, value.shape) for name, value in flat.items()}
        if layout != self._layout:
            before, now = (_described(each) for each in (layout if self._layout is None else self._layout, layout))
            for name in now | before:
                if before.get(name) != now.get(name):
                    was, has = (each.get(name, "absent") for each in (before, now))
                    raise BadInput(f"The extra {name!r} changed between steps: it was {was} and is now {has}.")
            self._layout = layout
        return flat


def stack(steps: list[dict[str, Any]]) -> Tensors:
    return {name: _stack([step[name] for step in steps]) for name in steps[0]}


def _stack(values: list[Any]) -> Tensor:
    if all(type(value) is np.ndarray for value in values):
        return torch.from_numpy(np.array(values))
    return torch.stack([torch.as_tensor(value) for value in values])


def _copy_into(flat: dict[str, Any], tree: Mapping[str, Any], prefix: str) -> None:
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            _copy_into(flat, value, f"{name}/")
        elif name in flat or name in RESERVED:
            raise BadInput(f"The extra {name!r} clashes with another extra or with a field of the segment.")
        else:
            flat[name] = value.copy() if type(value) is np.ndarray else torch.as_tensor(value).clone()


def _described(layout: dict[str, tuple[Any, ...]]) -> dict[str, str]:
    """Describe arrays and tensors in the same words."""
    return {name: f"{str(dtype).removeprefix('torch.')} of {list(shape)}" for name, (dtype, shape) in layout.items()}
