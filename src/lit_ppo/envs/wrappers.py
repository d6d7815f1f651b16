"""Wrappers that the presets name in `data.wrappers`."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from lit_ppo.envs.infos import COST, Options, ResetResult, StepResult, five_values
from lit_ppo.support.errors import count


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


class PayForPosition(gym.Wrapper):
    """Adds one number of the observation to the reward, and charges a cost of 1 wherever that is past `boundary`.

    On CartPole, the cart earns more the further right it is, so a cost limit gives up some of the return.
    """

    def __init__(self, env: gym.Env, index: int = 0, boundary: float = 0.5) -> None:
        super().__init__(env)
        self.index, self.boundary = index, boundary

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = five_values(self.env.step(action))
        position = float(obs[self.index])
        return obs, reward + position, terminated, truncated, info | {COST: float(position > self.boundary)}


class DelayReward(gym.Wrapper):
    """Pays the sum of the rewards every `steps` steps and at the episode's end, and 0 in between (Oh et al. 2018)."""

    def __init__(self, env: gym.Env, steps: int = 20) -> None:
        super().__init__(env)
        self.steps = count("steps", steps)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        self._owed, self._taken = 0.0, 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = five_values(self.env.step(action))
        self._owed, self._taken = self._owed + reward, self._taken + 1
        is_due = terminated or truncated or self._taken % self.steps == 0
        paid, self._owed = (self._owed, 0.0) if is_due else (0.0, self._owed)
        return obs, paid, terminated, truncated, info
