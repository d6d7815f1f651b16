"""ManiSkill's envs, and its tasks by name.

A task terminates at success, where its dense reward is highest, which would teach the policy to stay just short of it.
So episodes run to their time limit, as ManiSkill's own PPO evaluates, and trains without partial resets. Its default,
to reset and bootstrap at success, relies on its discount of 0.8: at 0.99, the policy unlearns success before the critic
has caught up.
"""

from importlib import import_module
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from lit_ppo.envs.infos import SUCCESS, BatchStepResult, Options, ResetResult
from lit_ppo.envs.layers import layers_of
from lit_ppo.envs.simulators.base import Simulator, TimeOuts

GPU_BACKENDS = {"sim_backend": ("auto", "gpu", "cuda", "physx_cuda"), "render_backend": ("gpu", "cuda", "sapien_cuda")}


class ManiSkillEnvs(Simulator):
    """Adapts a ManiSkill task. A bare task does not reset itself, so it is wrapped in ManiSkill's vector env."""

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


def single_env_wrapper(env: gym.Env) -> Any:
    """Return ManiSkill's wrapper that makes a task an ordinary single env, if `env` has it."""
    return next((layer for layer in layers_of(env) if type(layer).__name__ == "CPUGymWrapper"), None)


def make(task: str, /, num_envs: int, **kwargs: Any) -> gym.Env:
    import_module("mani_skill.envs")
    if torch.cuda.is_available():
        # ManiSkill would put every rank on the first GPU. It would also give a single env, as for a video, the CPU's
        # physics, after which the GPU's cannot start.
        for key, names in GPU_BACKENDS.items():
            if kwargs.get(key, "cuda") in names:
                kwargs[key] = f"cuda:{torch.cuda.current_device()}"
    return gym.make(task, num_envs=num_envs, **kwargs)
