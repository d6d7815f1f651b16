"""The simulators whose tasks `data.env` can name: EnvPool, ManiSkill and mjlab."""

import warnings
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from lit_ppo.envs.infos import SUCCESS, BatchStepResult, Options, ResetResult
from lit_ppo.envs.inspection import ACTOR_KEYS, layers_of, registered_for_actor
from lit_ppo.envs.simulators.interfaces import BatchedEnvs, Simulator, TimeOuts, attribute
from lit_ppo.envs.spaces.masks import MASK_KEY
from lit_ppo.support.errors import BadInput, one_line, positive_or_none, suggestion

POOL_KEYS = ("seed", "env_seed", "batch_size")  # EnvPool's arguments that the run sets
# ManiSkill's arguments, and the values by which each asks for any GPU.
GPU_BACKENDS = {"sim_backend": ("auto", "gpu", "cuda", "physx_cuda"), "render_backend": ("gpu", "cuda", "sapien_cuda")}


class EnvPoolEnvs(Simulator):
    """A pool takes its seed only when it is made, so the first reset makes it, and later seeds are ignored.

    Episodes that end are reset at once, which saves the filler step of the pool's own next-step reset.
    """

    def __init__(self, task: str, /, num_envs: int, **kwargs: Any) -> None:
        self._envpool, self._task, self._kwargs = import_module("envpool"), task, kwargs
        if task not in self._envpool.list_all_envs():
            raise ValueError(f"EnvPool has no such task.{suggestion(task, self._envpool.list_all_envs())}")
        if taken := sorted(kwargs.keys() & POOL_KEYS):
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
    if not isinstance(obs, dict) or (mask := obs.get(MASK_KEY)) is None:
        return obs
    return obs | {MASK_KEY: mask | ~mask.any(axis=tuple(range(1, mask.ndim)), keepdims=True)}


def _replace_rows(old: Any, which: np.ndarray, new: Any) -> Any:
    if isinstance(old, dict):
        return {name: _replace_rows(part, which, new[name]) for name, part in old.items()}
    merged = old.copy()
    merged[which] = new
    return merged


class ManiSkillEnvs(Simulator):
    """Adapts a ManiSkill task. A bare task does not reset itself, so it is wrapped in ManiSkill's vector env.

    A task terminates at success, where its dense reward is highest, which would teach the policy to stay just short of
    it. So episodes run to their time limit, as ManiSkill's own PPO evaluates, and trains without partial resets. Its
    default, to reset and bootstrap at success, relies on its discount of 0.8: at 0.99, the policy unlearns success
    before the critic has caught up.
    """

    def __init__(self, simulator: Any, time_outs: TimeOuts | None = None) -> None:
        if not isinstance(simulator, VectorEnv):
            wrapper = import_module("mani_skill.vector.wrappers.gymnasium").ManiSkillVectorEnv
            simulator = wrapper(simulator, ignore_terminations=time_outs != "flagged", record_metrics=True)
        self._resetter = next((layer for layer in layers_of(simulator) if hasattr(layer, "auto_reset")), simulator)
        self._resetter.auto_reset = True
        spaces = simulator.single_observation_space, simulator.single_action_space
        super().__init__(simulator, simulator.num_envs, *spaces, AutoresetMode.SAME_STEP)
        self._plays_on = time_outs != "flagged"
        if self._plays_on:
            self._resetter.ignore_terminations = True
        self._has_succeeded: Tensor | bool = False  # in each env's episode so far

    @property
    def max_episode_steps(self) -> int | None:
        return getattr(getattr(self._resetter, "spec", None), "max_episode_steps", None)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        self._has_succeeded = False
        return self.simulator.reset(seed=seed, options=options)

    def step(self, actions: Tensor) -> BatchStepResult:
        obs, reward, terminated, truncated, info = self.simulator.step(actions)
        # Make `success` what it would be if the first success ended the episode.
        if self._plays_on and SUCCESS in (last := info.get("final_info", info)):
            last["success_at_end"] = last[SUCCESS]
            last[SUCCESS] = self._has_succeeded = last[SUCCESS] | self._has_succeeded
        self._has_succeeded = ~(terminated | truncated) & self._has_succeeded
        return obs, reward, terminated, truncated, info


def cpu_gym_wrapper(env: gym.Env) -> Any:
    """Return ManiSkill's wrapper that makes a task an ordinary single env, if `env` has it."""
    return next((layer for layer in layers_of(env) if type(layer).__name__ == "CPUGymWrapper"), None)


def make_maniskill(task: str, /, num_envs: int, **kwargs: Any) -> gym.Env:
    import_module("mani_skill.envs")
    if torch.cuda.is_available():
        # ManiSkill would put every rank on the first GPU. It would also give a single env, as for a video, the CPU's
        # physics, after which the GPU's cannot start.
        for key, names in GPU_BACKENDS.items():
            if kwargs.get(key, "cuda") in names:
                kwargs[key] = f"cuda:{torch.cuda.current_device()}"
    return gym.make(task, num_envs=num_envs, **kwargs)


def resets_by_hand(env: object) -> bool:
    return getattr(attribute(env, "cfg"), "auto_reset", True) is False


class MjlabEnvs(BatchedEnvs):
    """With `auto_reset=False`, an env gives final observations, and waits to be reset.

    `clip_actions` limits each action's size, as in mjlab's runner. It is not a bound for the policy to scale to.
    `obs_groups` are that runner's too.
    """

    def __init__(self, simulator: Any, clip_actions: float | None = None, obs_groups: object = None) -> None:
        super().__init__(simulator)
        self._clip = clip_actions
        if obs_groups is not None:
            self.metadata[ACTOR_KEYS] = registered_for_actor(obs_groups)
        if resets_by_hand(simulator):
            self.metadata |= {"autoreset_mode": AutoresetMode.DISABLED, "is_mode_assumed": False}

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        if options and "reset_mask" in options:
            return self.simulator.reset(env_ids=options["reset_mask"].nonzero()[:, 0])
        return super().reset(seed=seed, options=options)

    def step(self, actions: Tensor) -> BatchStepResult:
        return super().step(actions if self._clip is None else actions.clamp(-self._clip, self._clip))


def make_mjlab(
    task: str, /, num_envs: int, device: str | None = None, render_mode: str | None = None, **fields: Any
) -> MjlabEnvs:
    """Make a registered task. `fields` replace those of its config, or its runner's `clip_actions`."""
    registry = import_module("mjlab.tasks.registry")
    if task not in registry.list_tasks():
        raise ValueError(f"mjlab has no such task.{suggestion(task, registry.list_tasks())}")
    config, runner = registry.load_env_cfg(task), registry.load_rl_cfg(task)
    clip_actions = positive_or_none("clip_actions", fields.pop("clip_actions", runner.clip_actions))
    config.scene.num_envs = num_envs
    for name, value in fields.items():
        if not hasattr(config, name):
            raise ValueError(f"its config has no field {name!r}.{suggestion(name, vars(config))}")
        setattr(config, name, value)
    device = device or (f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
    simulator = import_module("mjlab.envs").ManagerBasedRlEnv(config, device, render_mode)
    return MjlabEnvs(simulator, clip_actions, runner.obs_groups)
