"""Recording what a policy returns beside its action."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lit_ppo.batch import Segment, Step, Tensors
from lit_ppo.errors import BadInput

RESERVED = frozenset(Segment._fields + Step._fields)


class ExtrasRecorder:
    """Stacks each step's extras by path. The first step fixes their names, dtypes and shapes."""

    def __init__(self) -> None:
        self._layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] | None = None

    def flatten(self, extras: Mapping[str, Any] | None) -> Tensors:
        """A checked copy, since a policy may reuse its buffers."""
        flat: Tensors = {}
        for name, value in _by_path(extras or {}):
            if name in flat or name in RESERVED:
                raise BadInput(f"The extra {name!r} clashes with another extra or with a field of the segment.")
            flat[name] = (value if isinstance(value, Tensor) else torch.as_tensor(value)).clone()
        layout = {name: (value.dtype, tuple(value.shape)) for name, value in flat.items()}
        if self._layout is None:
            self._layout = layout
        if layout != self._layout:
            name = next(name for name in layout | self._layout if layout.get(name) != self._layout.get(name))
            before, now = self._layout.get(name, "absent"), layout.get(name, "absent")
            raise BadInput(f"The extra {name!r} changed between steps: it was {before} and is now {now}.")
        return flat


def stack(steps: list[Tensors]) -> Tensors:
    return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}


def _by_path(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _by_path(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
