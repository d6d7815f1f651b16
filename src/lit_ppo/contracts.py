"""What the module and the datamodule ask of each other, since neither imports the other, and of the Trainer."""

import logging
from typing import Any, Protocol

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from lit_ppo.errors import BadInput
from lit_ppo.lagrangian import Lagrangian
from lit_ppo.lineup import Lineup
from lit_ppo.metrics import Row
from lit_ppo.sil import SILConfig
from lit_ppo.spaces import Spec

log = logging.getLogger(__name__)


class DataSide(Protocol):
    """The datamodule, as the module sees it."""

    replay: Any

    @property
    def spec(self) -> Spec | Lineup: ...

    @property
    def progress(self) -> float:
        """Env steps taken, as a share of `total_steps`."""

    def metrics(self) -> Row: ...


class ModuleSide(Protocol):
    """The module, as the dataset sees it."""

    policy: Any
    ewma: Any
    lagrangian: Lagrangian | None

    def kl_exceeded(self, minibatches: int) -> bool: ...


def check_trainer(trainer: Trainer) -> None:
    """Refuse Trainer options that would silently train something else."""
    if trainer.gradient_clip_val or trainer.gradient_clip_algorithm:
        raise BadInput("trainer.gradient_clip_val and gradient_clip_algorithm are not used: set model.max_grad_norm.")
    if trainer.accumulate_grad_batches != 1:
        raise BadInput("trainer.accumulate_grad_batches is not used: for larger steps, lower data.num_minibatches.")
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise BadInput(f"trainer.precision must be 32-true or bf16-mixed, not {trainer.precision}.")


def check_stepped(trainer: Trainer) -> None:
    """Under manual optimisation, Lightning drops a loss that `training_step` returns."""
    if not trainer.global_step:
        raise BadInput("An epoch took no gradient step. A subclass should override loss, and not training_step.")


def check_hooks(module: LightningModule) -> None:
    """Lightning calls these only under automatic optimisation."""
    for hook in ("optimizer_step", "optimizer_zero_grad", "on_before_zero_grad", "configure_gradient_clipping"):
        if is_overridden(hook, module):
            raise BadInput(f"{type(module).__name__}.{hook} would never be called: override gradient_step instead.")


def warn_if_no_replay(sil: SILConfig, data: DataSide) -> None:
    if sil != SILConfig() and data.replay is None:
        rank_zero_only(log.warning)(
            "model.sil is set, but does nothing without data.replay: add --config overlays/sil."
        )


def share_buffers(trainer: Trainer | None) -> None:
    """Before a step, so that rank 0's buffers, which are those saved, are every rank's. Under manual optimisation DDP
    would send them only at a process's first step."""
    if trainer is not None and isinstance(model := trainer.strategy.model, DistributedDataParallel):
        model.require_forward_param_sync = True


def allow_idle_weights(trainer: Trainer) -> None:
    """A step trains one team, and a replay step no cost critic or extra loss. DDP would refuse the unused weights, and
    Lightning has no public way to allow them once the Trainer is built.

    It also stops DDP from regrouping its gradients after a process's first step. From three ranks up that changes the
    order of their sum, so a resumed run would round differently.
    """
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True
