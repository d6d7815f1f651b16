"""A `Layout`'s conversions for batches of tensors, without NumPy, so that they can be compiled."""

import math
from typing import Any

import torch

from lit_ppo.envs.spaces.layout import Layout, shape_of
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import map_tensors
from lit_ppo.types import Tensors


class TensorLayout:
    def __init__(self, layout: Layout, size: int, device: torch.device) -> None:
        self._keys, self._paths, self._device = layout.keys, layout.paths, device
        self._shapes = {name: (size, *shape_of(leaf)) for name, leaf in layout.leaves.items()}
        self._dtypes = {name: getattr(torch, dtype.name) for name, dtype in layout.dtypes.items()}
        self._bounds = {
            name: [torch.tensor(bound, dtype=self._dtypes[name], device=device) for bound in (low, end - 1)]
            for name, (low, end) in layout.ranges.items()
        }

    def flatten(self, value: Any) -> Tensors:
        flat = {}
        for name, keys in self._keys.items():
            flat[name] = value
            for key in keys:
                flat[name] = flat[name][key]
        return self.reshape(flat)

    def reshape(self, flat: dict[str, Any]) -> Tensors:
        parts = {name: torch.as_tensor(flat[name], device=self._device) for name in self._shapes}
        for name, shape in self._shapes.items():
            if parts[name].numel() != math.prod(shape):
                raise BadInput(f"{name!r} must have the shape {shape}, but has {tuple(parts[name].shape)}.")
        return {name: parts[name].reshape(shape) for name, shape in self._shapes.items()}

    def cast(self, flat: Tensors) -> Tensors:
        return {name: flat[name].to(dtype) for name, dtype in self._dtypes.items()}

    def unflatten(self, flat: Tensors) -> Any:
        return map_tensors(lambda name: flat[name], self._paths, str)  # type: ignore[index]

    def clamp(self, flat: Tensors) -> Tensors:
        """Bring Discrete and MultiDiscrete entries into their spaces."""
        return flat | {name: flat[name].clamp(*bounds) for name, bounds in self._bounds.items()}
