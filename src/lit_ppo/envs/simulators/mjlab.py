"""mjlab's envs, and its tasks by name."""

from importlib import import_module
from typing import Any

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from lit_ppo.envs.groups import ACTOR_KEYS, registered_for_actor
from lit_ppo.envs.infos import BatchStepResult, Options, ResetResult
from lit_ppo.envs.simulators.base import BatchedEnvs, attribute
from lit_ppo.support.errors import positive_or_none, suggestion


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


def make(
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
