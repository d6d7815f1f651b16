"""Wrappers that the presets name in `data.wrappers`."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class KeepIndices(gym.ObservationWrapper):
    """Shows only some numbers of a flat Box observation, such as the positions without the velocities."""

    def __init__(self, env: gym.Env, indices: Sequence[int]) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, Box) or len(space.shape) != 1:
            raise ValueError(f"KeepIndices needs a Box observation of one dimension, not {space}")
        self.indices = list(indices)
        self.observation_space = Box(space.low[self.indices], space.high[self.indices], dtype=space.low.dtype.type)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.asarray(observation)[self.indices]
