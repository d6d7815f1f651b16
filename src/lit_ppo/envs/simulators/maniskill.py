"""ManiSkill's envs, and its tasks by name."""

from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.envs.simulators.base import Simulator


class ManiSkillEnvs(Simulator):
    """Adapts a ManiSkill task. A bare task does not reset itself, so it is wrapped in ManiSkill's vector env."""

    def __init__(self, simulator: Any) -> None:
        if not isinstance(simulator, VectorEnv):
            wrapper = import_module("mani_skill.vector.wrappers.gymnasium").ManiSkillVectorEnv
            simulator = wrapper(simulator, record_metrics=True)
        simulator.auto_reset = True
        spaces = simulator.single_observation_space, simulator.single_action_space
        super().__init__(simulator, simulator.num_envs, *spaces, AutoresetMode.SAME_STEP)

    @property
    def max_episode_steps(self) -> int | None:
        return getattr(self.simulator.spec, "max_episode_steps", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.simulator.reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self.simulator.step(actions)


def make(task: str, /, num_envs: int, **kwargs: Any) -> gym.Env:
    import_module("mani_skill.envs")
    return gym.make(task, num_envs=num_envs, **kwargs)
