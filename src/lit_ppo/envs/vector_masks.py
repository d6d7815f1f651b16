"""Finding the action masks of a whole vector env."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from lit_ppo.envs.infos import info_of
from lit_ppo.masks import KEY, METHOD, MaskLayout, has_mask_entry


class VectorMasks:
    """From an `action_masks()` method, or else the info, or else the observation."""

    def __init__(self, vector: VectorEnv, action_space: Space) -> None:
        self.layout = MaskLayout(action_space)
        self.vector = vector
        self.is_adapted = bool(vector.metadata.get("restorable"))  # then `Adapter` has put every mask in the info
        self.method = _find_method(vector) if self.layout.applies and not self.is_adapted else None

    def read(self, obs: Any, info: dict[str, Any], needed: np.ndarray) -> np.ndarray | None:
        """[B, size], or None if there are no masks. Envs that gave none, or are not `needed`, allow everything."""
        if not self.layout.applies:
            return None
        if self.method is not None:
            masks = self.method()
        elif KEY in info:
            masks, needed = info[KEY], needed & info.get(f"_{KEY}", True)
            if isinstance(masks, Mapping):
                masks = [info_of(masks, index) for index in range(len(needed))]
        elif not self.is_adapted and has_mask_entry(self.vector.observation_space):
            space: Any = self.vector.observation_space
            masks = obs[KEY] if isinstance(obs[KEY], np.ndarray) else list(iterate(space[KEY], obs[KEY]))
        else:
            return None

        rows = np.ones((len(needed), self.layout.size), bool)
        if isinstance(masks, np.ndarray) and masks.dtype != object and needed.any():
            rows[needed] = self.layout.rows(masks[needed])
        else:
            for index in needed.nonzero()[0]:
                rows[index] = self.layout.row(masks[index])
        return rows


def _find_method(vector: Any) -> Any:
    """Of the vector env or a wrapper round it, or else of each env inside it."""
    while not hasattr(vector, METHOD) and vector is not vector.unwrapped:
        vector = vector.env
    if hasattr(vector, METHOD):
        return getattr(vector, METHOD)
    if isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and all(vector.call("has_wrapper_attr", METHOD)):
        return partial(vector.call, METHOD)
    return None
