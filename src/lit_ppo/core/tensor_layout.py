"""A `Layout`'s conversions for batches of tensors, without NumPy, so that they can be compiled."""

from typing import Any

import torch

from lit_ppo.core.spaces import Layout, shape_of
from lit_ppo.core.trees import map_tensors
from lit_ppo.core.types import Tensors


class TensorLayout:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._keys, self._device = layout.keys, device
        self._shapes = {name: shape_of(leaf) for name, leaf in layout.leaves.items()}
        self._dtypes = {name: getattr(torch, dtype.name) for name, dtype in layout.dtypes.items()}
        self._paths = layout.paths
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
        return self.convert(flat)

    def convert(self, flat: Tensors) -> Tensors:
        """Give each entry its space's dtype and shape."""
        parts = {
            name: torch.as_tensor(flat[name], dtype=own, device=self._device) for name, own in self._dtypes.items()
        }
        return {name: part.reshape(-1, *self._shapes[name]) for name, part in parts.items()}

    def unflatten(self, flat: Tensors) -> Any:
        return map_tensors(lambda name: flat[name], self._paths, str)  # type: ignore[index]

    def clamp(self, flat: Tensors) -> Tensors:
        """Bring Discrete and MultiDiscrete entries into their spaces."""
        return flat | {name: flat[name].clamp(*bounds) for name, bounds in self._bounds.items()}
