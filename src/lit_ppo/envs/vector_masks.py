"""Finding the action masks of a whole vector env."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from lit_ppo.envs.abilities import abilities_of
from lit_ppo.envs.arrays import Array, arrays_of
from lit_ppo.envs.infos import Info, info_of
from lit_ppo.envs.spaces.masks import KEY, MASK_SOURCE, METHOD, MaskLayout, mask_entry


class VectorMasks:
    """Reads masks from an `action_masks()` method, the info or the observation."""

    def __init__(self, vector: VectorEnv, action_space: Space) -> None:
        self.layout = MaskLayout(action_space, vector.metadata.get(MASK_SOURCE))
        is_adapted = abilities_of(vector).is_checked
        self.method = _find_method(vector) if self.layout.applies and not is_adapted else None
        self._entry = None if is_adapted else mask_entry(vector.single_observation_space)
        self.was_left_out = False  # whether an env has given no mask at some step

    def read(self, obs: Any, info: Info, needed: Array) -> Array | None:
        """Return [B, size], or None without masks. Envs that gave none, or are not `needed`, allow everything."""
        if not self.layout.applies:
            return None
        if self.method is None and self._entry is None:
            if not self.was_left_out and (has_mask := info.get(f"_{KEY}", KEY in info)) is not True:
                self.was_left_out = bool((needed & ~arrays_of(needed).convert(has_mask, bool)).any())
            if KEY not in info:
                return None
        masks = {} if self.method is None else {"method": self.method()}
        if (given := info.get(KEY)) is not None:
            is_nested = isinstance(given, Mapping)
            masks["info"] = [info_of(given, index) for index in range(len(needed))] if is_nested else given
        if isinstance(self._entry, Dict | Tuple):
            masks["observation"] = list(iterate(batch_space(self._entry, len(needed)), obs[KEY]))
        elif self._entry is not None:
            masks["observation"] = obs[KEY]
        if given is None or f"_{KEY}" not in info:
            return self.layout.one_of(masks, partial(self._rows, needed))
        # Only some envs may have a mask in the info. Each of the two results is all true in the other's rows.
        in_info = arrays_of(needed).convert(info[f"_{KEY}"], bool)
        rows = self.layout.one_of(masks, partial(self._rows, needed & in_info))
        del masks["info"]
        others = self.layout.one_of(masks, partial(self._rows, needed & ~in_info))
        return rows if others is None or rows is None else rows & others

    def _rows(self, needed: Array, masks: Any) -> Array:
        arrays = arrays_of(needed)
        rows: Any = arrays.full((len(needed), self.layout.size), True, bool)
        if isinstance(masks, np.ndarray | Tensor) and masks.dtype != object and needed.any():
            rows[needed] = self.layout.rows(arrays.convert(masks, None)[needed])
        else:
            for index in arrays.library.where(needed)[0].tolist():
                rows[index] = arrays.convert(self.layout.row(masks[index]), bool)
        return rows


def _find_method(vector: VectorEnv) -> Callable[[], Any] | None:
    """Return the mask method of the vector env or its wrappers, or else one that calls each env's."""
    while not hasattr(vector, METHOD) and isinstance(vector, VectorWrapper):
        vector = vector.env
    if hasattr(vector, METHOD):
        return getattr(vector, METHOD)
    if isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and all(vector.call("has_wrapper_attr", METHOD)):
        return partial(vector.call, METHOD)
    return None
