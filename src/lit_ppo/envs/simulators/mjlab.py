"""mjlab's envs, and its tasks by name."""

from importlib import import_module
from typing import Any

import torch
from gymnasium.vector import AutoresetMode

from lit_ppo.envs.simulators.base import attribute
from lit_ppo.envs.simulators.batched import BatchedEnvs
from lit_ppo.support.errors import suggestion


def resets_by_hand(env: Any) -> bool:
    return getattr(attribute(env, "cfg"), "auto_reset", True) is False


class MjlabEnvs(BatchedEnvs):
    """Adapts an env with `auto_reset=False`, which gives final observations. `BatchedEnvs` adapts the default."""

    def __init__(self, simulator: Any) -> None:
        super().__init__(simulator)
        self.metadata |= {"autoreset_mode": AutoresetMode.DISABLED, "is_mode_assumed": False}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            return self.simulator.reset(env_ids=options["reset_mask"].nonzero()[:, 0])
        return super().reset(seed=seed, options=options)


def make(task: str, /, num_envs: int, device: str | None = None, render_mode: str | None = None, **fields: Any) -> Any:
    """Make a registered task. `fields` replace those of its config."""
    registry = import_module("mjlab.tasks.registry")
    if task not in registry.list_tasks():
        raise ValueError(f"mjlab has no such task.{suggestion(task, registry.list_tasks())}")
    config = registry.load_env_cfg(task)
    config.scene.num_envs = num_envs
    for name, value in fields.items():
        if not hasattr(config, name):
            raise ValueError(f"its config has no field {name!r}.{suggestion(name, vars(config))}")
        setattr(config, name, value)
    device = device or (f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
    return import_module("mjlab.envs").ManagerBasedRlEnv(config, device, render_mode)
