"""Adapting a user's env to what a vector env needs, and explaining what is wrong if that fails."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from lit_ppo.core.masks import KEY, METHOD, MaskLayout, has_mask_entry
from lit_ppo.core.spaces import Layout, Spec
from lit_ppo.envs.infos import ALWAYS, LAST_INFO, numbers_in, one_number
from lit_ppo.support.errors import BadInput


class Adapter(gym.Wrapper):
    """Returns only what a vector env can stack: an observation in its space's dtypes and without text, a number for
    the reward and each info key, a flat action mask, and each episode's last info as one object."""

    def __init__(self, env: gym.Env, index: int, info_keys: Iterable[str] = ALWAYS) -> None:
        super().__init__(env)
        self.index, self.info_keys = index, tuple(info_keys)
        self.observations = Layout(env.observation_space, "obs")
        self.observation_space = self.observations.space
        self._shape, self._dtype = self.observation_space.shape, self.observation_space.dtype
        self.masks = MaskLayout(env.action_space)
        self.has_mask_method = self.masks.applies and env.has_wrapper_attr(METHOD)
        shows_mask = has_mask_entry(env.observation_space) or self.has_mask_method
        if has_mask_entry(getattr(env.unwrapped, "observation_space", None)) and not shows_mask:
            warnings.warn(f"A wrapper hides the observation's {KEY}. Only one in the info will be used.", stacklevel=1)
        parameters = inspect.signature(env.reset).parameters
        if not ({"seed", "options"} <= parameters.keys() or any(p.kind is p.VAR_KEYWORD for p in parameters.values())):
            raise BadInput("data.env must have Gymnasium's reset(self, *, seed=None, options=None).")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = options or None  # a vector env's partial reset passes on {}, which an env may take for a request
        if seed is None:
            obs, info = self.env.reset(seed=None, options=options)
            return self.cast(obs), self.mask(obs, info)
        # For envs that sample their own spaces, or forget `super().reset(seed=seed)`.
        inner = self.env.unwrapped
        for offset, name in enumerate(("observation_space", "action_space"), start=1):
            if isinstance(space := getattr(inner, name, None), gym.Space):
                space.seed(seed + offset * 2**32)
        if isinstance(inner.np_random, np.random.Generator):
            gym.Env.reset(inner, seed=seed)
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise BadInput("data.env: reset must return (observation, info).")
        return self.cast(result[0]), self.mask(*result)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            result = self.env.step(action)
        except Exception as error:
            error.add_note(f"Raised in the step of env {self.index}.")
            raise
        obs, reward, terminated, truncated, info = five_values(result)
        passed = numbers_in(info, self.info_keys, self.index) if info else {}
        terminated, truncated = bool(terminated), bool(truncated)
        if terminated or truncated:
            passed[LAST_INFO] = (dict(info),)
        elif info or self.has_mask_method or (type(obs) is not np.ndarray and isinstance(obs, Mapping)):
            passed |= self.mask(obs, info)
        reward = reward if isinstance(reward, float) else one_number(reward, "reward", self.index)
        return self.cast(obs), reward, terminated, truncated, passed

    def cast(self, obs: Any) -> Any:
        if type(obs) is np.ndarray and obs.shape == self._shape and obs.dtype == self._dtype:
            return obs
        try:
            return self.observations.unflatten(self.observations.flatten_one(obs))
        except BadInput as error:
            raise BadInput(f"data.env: in env {self.index}, {error}") from error

    def mask(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        if self.has_mask_method:
            method = self.env.get_wrapper_attr(METHOD)
            info = {KEY: method() if callable(method) else method}
        row = self.masks.find(obs, info)
        return {} if row is None else {KEY: row}


def five_values(result: tuple) -> tuple:
    """Return a step's result as five values. The cost of a six-value result moves into the info."""
    if len(result) == 5:
        return result
    if len(result) != 6:
        wanted = "(observation, reward, terminated, truncated, info)"
        raise BadInput(f"data.env: step must return {wanted}, not {len(result)} values.")
    obs, reward, cost, terminated, truncated, info = result
    return obs, reward, terminated, truncated, {**info, "cost": cost}


def spec_of(env: gym.Env | VectorEnv) -> Spec:
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    names = [f"{prefix}observation_space", f"{prefix}action_space"]
    for name in names:
        if not isinstance(getattr(env, name, None), gym.Space):
            raise BadInput(f"data.env: {type(env).__name__} must set {name} to a Gymnasium space.")
    return Spec(*(getattr(env, name) for name in names))
