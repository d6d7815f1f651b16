"""PPO on PyTorch Lightning. Start reading at `module.py`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_ppo.agent import load_agent
    from lit_ppo.algorithms.visits import VisitCounter
    from lit_ppo.core.protocols import (
        ActionHead,
        BatchSource,
        Estimator,
        LossTerm,
        Memory,
        RewardSignal,
        RolloutSource,
        Schedule,
    )
    from lit_ppo.core.tensor_env import TensorEnv
    from lit_ppo.core.types import Batch, Output, ReplayBatch, Segment, Step
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO
    from lit_ppo.networks.config import NetworkConfig
    from lit_ppo.networks.layers import OutputLayer
    from lit_ppo.replay.buffer import PrioritizedReplay
    from lit_ppo.rollout.minibatches import minibatches
    from lit_ppo.rollout.roller import Roller
    from lit_ppo.runtime.callbacks.evaluation import Evaluation
    from lit_ppo.support.errors import BadInput
    from lit_ppo.support.running_moments import RunningMoments

_EXPORTS = {
    "agent": "load_agent",
    "algorithms.visits": "VisitCounter",
    "core.protocols": "ActionHead BatchSource Estimator LossTerm Memory RewardSignal RolloutSource Schedule",
    "core.tensor_env": "TensorEnv",
    "core.types": "Batch Output ReplayBatch Segment Step",
    "datamodule": "RolloutDataModule",
    "module": "PPO",
    "networks.config": "NetworkConfig",
    "networks.layers": "OutputLayer",
    "replay.buffer": "PrioritizedReplay",
    "rollout.minibatches": "minibatches",
    "rollout.roller": "Roller",
    "runtime.callbacks.evaluation": "Evaluation",
    "support.errors": "BadInput",
    "support.running_moments": "RunningMoments",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, and `Roller`, `load_agent` and `--help` do not need it.
    if name not in _MODULES:
        raise AttributeError(f"module 'lit_ppo' has no attribute {name!r}")
    return getattr(import_module(f"lit_ppo.{_MODULES[name]}"), name)
