"""PPO on PyTorch Lightning. Start reading at `iteration.py`, and then `module.py`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.envs.tensor_env import TensorEnv
    from lit_ppo.features.exploration import VisitCounter
    from lit_ppo.features.imitation.buffer import PrioritizedReplay
    from lit_ppo.module import PPO
    from lit_ppo.networks.config import NetworkConfig
    from lit_ppo.networks.layers import OutputLayer
    from lit_ppo.rollout.minibatches import minibatches
    from lit_ppo.rollout.roller import Roller
    from lit_ppo.runs.callbacks.evaluation import Evaluation
    from lit_ppo.runs.callbacks.run_logger import RunLogger
    from lit_ppo.runs.loading import load_agent
    from lit_ppo.seams import (
        ActionHead,
        BatchSource,
        Body,
        Estimator,
        LossTerm,
        Memory,
        Proximal,
        RewardSignal,
        RolloutSource,
        Schedule,
        UpdateRule,
        ValueHead,
    )
    from lit_ppo.support.errors import BadInput
    from lit_ppo.support.moments import RunningMoments
    from lit_ppo.types import Batch, Output, ReplayBatch, Segment, Step

_EXPORTS = {
    "runs.loading": "load_agent",
    "features.exploration": "VisitCounter",
    "seams": "ActionHead BatchSource Body Estimator LossTerm Memory Proximal RewardSignal RolloutSource Schedule "
    "UpdateRule ValueHead",
    "envs.tensor_env": "TensorEnv",
    "types": "Batch Output ReplayBatch Segment Step",
    "datamodule": "RolloutDataModule",
    "module": "PPO",
    "networks.config": "NetworkConfig",
    "networks.layers": "OutputLayer",
    "features.imitation.buffer": "PrioritizedReplay",
    "rollout.minibatches": "minibatches",
    "rollout.roller": "Roller",
    "runs.callbacks.evaluation": "Evaluation",
    "runs.callbacks.run_logger": "RunLogger",
    "support.errors": "BadInput",
    "support.moments": "RunningMoments",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, and `Roller`, `load_agent` and `--help` do not need it.
    if name not in _MODULES:
        raise AttributeError(f"module 'lit_ppo' has no attribute {name!r}")
    return getattr(import_module(f"lit_ppo.{_MODULES[name]}"), name)
