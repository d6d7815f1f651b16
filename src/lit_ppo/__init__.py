"""PPO on PyTorch Lightning. Start reading at `module.py`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_ppo.agent import load_agent
    from lit_ppo.data.datamodule import RolloutDataModule
    from lit_ppo.data.replay import PrioritizedReplay
    from lit_ppo.data.roller import Roller
    from lit_ppo.module import PPO
    from lit_ppo.networks.config import NetworkConfig

__all__ = ["PPO", "NetworkConfig", "PrioritizedReplay", "Roller", "RolloutDataModule", "load_agent"]

_HOMES = {
    "PPO": "module",
    "NetworkConfig": "networks.config",
    "PrioritizedReplay": "data.replay",
    "Roller": "data.roller",
    "RolloutDataModule": "data.datamodule",
    "load_agent": "agent",
}


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, and `Roller`, `load_agent` and `--help` do not need it.
    if name not in _HOMES:
        raise AttributeError(f"module 'lit_ppo' has no attribute {name!r}")
    return getattr(import_module(f"lit_ppo.{_HOMES[name]}"), name)
