"""What a fit needs of the Trainer and of DDP."""

import logging
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import rank_zero_only
from torch.nn.parallel import DistributedDataParallel

from lit_ppo.algorithms.sil import SILConfig
from lit_ppo.support.errors import BadInput

rank_zero_warning = rank_zero_only(logging.getLogger(__name__).warning)


def check_trainer(trainer: Trainer) -> None:
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise BadInput(f"trainer.precision must be 32-true, bf16-mixed or 16-mixed, not {trainer.precision}.")


def check_stepped(trainer: Trainer) -> None:
    """Catch a `training_step` that only returns its loss, which Lightning drops under manual optimisation."""
    if not trainer.global_step:
        raise BadInput("An epoch took no gradient step. A subclass should override loss, and not training_step.")


def warn_if_no_replay(sil: SILConfig, data: Any) -> None:
    if sil != SILConfig() and data.replay is None and not data.batch_sources:
        rank_zero_warning("model.sil is set, but does nothing without data.replay: add --config overlays/sil.")


def keep_own_buffers(trainer: Trainer) -> None:
    """Stop DDP from overwriting each rank's buffers at a process's first step, or a resumed run would differ."""
    if isinstance(model := trainer.strategy.model, DistributedDataParallel):
        model.require_forward_param_sync = False


def share_buffers(trainer: Trainer, model: Any) -> None:
    """Give every rank the buffers of rank 0, which are the ones that are saved. A plug-in's are saved for each rank."""
    if trainer.world_size > 1:
        per_rank = {id(buffer) for plugin in model.plugins.values() for buffer in plugin.buffers()}
        buffers = [buffer for buffer in model.buffers() if id(buffer) not in per_rank]
        for buffer, first in zip(buffers, trainer.strategy.broadcast([own.cpu() for own in buffers]), strict=True):
            buffer.copy_(first)


def enable_find_unused_parameters(trainer: Trainer) -> None:
    """Let steps leave weights unused. Lightning has no public way to allow that once the Trainer is built.

    It also stops DDP from regrouping its gradients after a process's first step. From three ranks up that changes the
    order of their sum, so a resumed run would round differently.
    """
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True
