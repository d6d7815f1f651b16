"""EnvPool's tasks by name."""

import warnings
from importlib import import_module
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from lit_ppo.envs.infos import BatchStepResult, Options, ResetResult
from lit_ppo.envs.simulators.base import Simulator
from lit_ppo.envs.spaces.masks import KEY
from lit_ppo.support.errors import BadInput, one_line, suggestion

OWN_KEYS = ("seed", "env_seed", "batch_size")


class EnvPoolEnvs(Simulator):
    """A pool takes its seed only when it is made, so the first reset makes it, and later seeds are ignored.

    Episodes that end are reset at once, which saves the filler step of the pool's own next-step reset.
    """

    def __init__(self, task: str, /, num_envs: int, **kwargs: Any) -> None:
        self._envpool, self._task, self._kwargs = import_module("envpool"), task, kwargs
        if task not in self._envpool.list_all_envs():
            raise ValueError(f"EnvPool has no such task.{suggestion(task, self._envpool.list_all_envs())}")
        if taken := sorted(kwargs.keys() & OWN_KEYS):
            raise ValueError(f"{taken[0]} cannot be set: the run seeds the envs, and steps all of them together.")
        spec = self._envpool.make_spec(task, **{key: kwargs[key] for key in kwargs.keys() - {"render_mode"}})
        if spec.config.max_num_players > 1:
            raise ValueError("it has several players, which is not supported.")
        with warnings.catch_warnings(action="ignore"):  # Gymnasium warns of the bounds' precision
            observation, action = spec.gymnasium_observation_space, spec.gymnasium_action_space
        super().__init__(None, num_envs, observation, action, AutoresetMode.DISABLED)
        self._limit, self._lengths = spec.config.max_episode_steps, np.zeros(num_envs, int)

    @property
    def max_episode_steps(self) -> int | None:
        return self._limit if self._limit < np.iinfo(np.int32).max else None

    @property
    def episode_length_buf(self) -> np.ndarray:
        return self._lengths

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        if (which := (options or {}).get("reset_mask")) is not None:
            new, _ = self.simulator.reset(options=options)
            self._lengths[which] = 0
            return _replace_rows(self._obs, which, _with_a_move(new)), {}
        if self.simulator is None:
            self.simulator = self._make_pool(seed or 0)
        self._lengths[:] = 0
        return _with_a_move(self.simulator.reset(options=options)[0]), {}

    def step(self, actions: np.ndarray) -> BatchStepResult:
        self._obs, reward, terminated, truncated, info = self.simulator.step(actions)
        self._lengths += 1
        info = {key: value for key, value in info.items() if key != "players"}
        if terms := {key: value for key, value in info.items() if key.startswith("reward_")}:
            info["log"] = terms
        return self._obs, reward, terminated, truncated | (self._lengths >= self._limit), info

    def _make_pool(self, seed: int) -> Any:
        """Env i gets `seed + i`."""
        try:
            return self._envpool.make_gymnasium(self._task, num_envs=self.num_envs, seed=seed, **self._kwargs)
        except RuntimeError as error:  # such as a task's missing data file
            raise BadInput(f"data.env: EnvPool cannot make {self._task} ({one_line(error)}).") from error


def _with_a_move(obs: Any) -> Any:
    """Allow any move where a puzzle starts with no legal one, as Jumanji's may. That move ends the episode."""
    if not isinstance(obs, dict) or (mask := obs.get(KEY)) is None:
        return obs
    return obs | {KEY: mask | ~mask.any(axis=tuple(range(1, mask.ndim)), keepdims=True)}


def _replace_rows(old: Any, which: np.ndarray, new: Any) -> Any:
    if isinstance(old, dict):
        return {name: _replace_rows(part, which, new[name]) for name, part in old.items()}
    merged = old.copy()
    merged[which] = new
    return merged
