"""Integer actions whose mask, in the observation, is not in the flat form. Jumanji's tasks have two such forms.

Each number of an integer Box has a row of the mask, as with several agents: it is a MultiDiscrete, of the same values.
Or the mask has an axis for each number, as for a square of a board: the action is one choice among all combinations.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import VectorActionWrapper, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from lit_ppo.envs.arrays import Array, arrays_of
from lit_ppo.envs.layers import layers_of
from lit_ppo.envs.spaces.masks import KEY
from lit_ppo.support.errors import BadInput


class Choices:
    """The discrete space that the mask is for, and the way back to the env's own actions."""

    def __init__(self, space: Discrete | MultiDiscrete, own: Space, lowest: np.ndarray, sizes: list[int]) -> None:
        self.space, self._own, self._lowest, self._sizes = space, own, lowest, sizes

    def to_env(self, action: Array) -> Array:
        """Convert one env's action, or a batch of them."""
        arrays = arrays_of(action)
        if isinstance(self.space, Discrete):
            library = torch if isinstance(action, Tensor) else np
            places = library.stack(library.unravel_index(action, self._sizes), -1)
            action = (places + arrays.convert(self._lowest, int)).reshape(*np.shape(action), *self._own.shape or ())
        return arrays.convert(action, self._own.dtype)


class MaskedChoices(gym.ActionWrapper):
    def __init__(self, env: gym.Env, choices: Choices) -> None:
        super().__init__(env)
        self.action_space, self._choices = choices.space, choices

    def action(self, action: Array) -> Array:
        return self._choices.to_env(action)


class VectorMaskedChoices(VectorActionWrapper):
    def __init__(self, env: VectorEnv, choices: Choices) -> None:
        super().__init__(env)
        self.single_action_space, self._choices = choices.space, choices
        self.action_space = batch_space(choices.space, env.num_envs)

    def actions(self, actions: Array) -> Array:
        return self._choices.to_env(actions)


def with_masked_choices(env: Any) -> Any:
    """Give the env the discrete action space that its mask is for, if its own is not that."""
    is_vector, shape = isinstance(env, VectorEnv), _mask_shape(env)
    action = getattr(env, "single_action_space" if is_vector else "action_space", None)
    if shape is None or (choices := _choices(action, shape)) is None:
        return env
    return VectorMaskedChoices(env, choices) if is_vector else MaskedChoices(env, choices)


def _mask_shape(env: Any) -> tuple[int, ...] | None:
    """Look inside the wrappers too, since one that flattens the observation passes its mask on."""
    for layer in layers_of(env):
        space = getattr(
            layer, "single_observation_space" if isinstance(layer, VectorEnv) else "observation_space", None
        )
        if isinstance(space, Dict) and KEY in space.spaces:
            return space[KEY].shape
    return None


def _choices(action: Space | None, shape: tuple[int, ...]) -> Choices | None:
    if isinstance(action, Box) and action.low.dtype.kind in "iu":
        lowest = action.low.astype(int)
        counts = action.high.astype(int) - lowest + 1
    elif isinstance(action, MultiDiscrete):
        lowest, counts = action.start, action.nvec
    else:
        return None
    sizes = counts.ravel().tolist()
    has_rows = shape in ((sum(sizes),), (*counts.shape, max(sizes))) and math.prod(shape) == sum(sizes)
    has_axes = len(sizes) > 1 and shape == tuple(sizes)
    if isinstance(action, MultiDiscrete) and (math.prod(shape) == sum(sizes) or not has_axes):
        return None
    if has_rows and has_axes:
        raise BadInput(
            f"data.env: its {KEY} of shape {shape} may have a row or an axis for each number of the action. Make the "
            "action space MultiDiscrete([2, 2]) for the first, or Discrete(4) for the second."
        )
    if has_rows:
        return Choices(MultiDiscrete(counts, start=lowest), action, lowest, sizes)
    return Choices(Discrete(math.prod(sizes)), action, lowest.ravel(), sizes) if has_axes else None
