"""Checks of a fit's settings, and the adjustments that it needs to the Trainer and to DDP."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import BatchSizeFinder, LearningRateFinder
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import rank_zero_only
from torch.nn.parallel import DistributedDataParallel

from lit_ppo.seams import Plugin
from lit_ppo.support.errors import BadInput
from lit_ppo.support.plugin_state import PluginState

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule

# The datamodule's numbers and flags that a fit reads once, when it starts.
FIXED = ("num_envs", "rollout_steps", "passes", "num_minibatches", "minibatch_size", "chunk_length", "whole_episodes")
FIXED_FOR_TARGETS = ("gamma", "gae_lambda", "normalize_rewards", "sign_rewards", "normalize_advantages")

rank_zero_warning = rank_zero_only(logging.getLogger(__name__).warning)


def check_trainer(trainer: Any) -> None:
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise BadInput(f"trainer.precision must be 32-true, bf16-mixed or 16-mixed, not {trainer.precision}.")
    if any(isinstance(own, BatchSizeFinder | LearningRateFinder) for own in trainer.callbacks):
        raise BadInput("Lightning's Tuner does not suit PPO, whose data change as it trains. Compare whole runs.")


def close_last_epoch(checkpoint: dict[str, Any]) -> None:
    """Mark the checkpoint's epoch as complete. Lightning would resume in mid-epoch, but the rollout is not saved."""
    if loop := checkpoint.get("loops", {}).get("fit_loop"):
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        if epochs["total"]["started"] > epochs["total"]["processed"] and not batches["is_last_batch"]:
            rank_zero_warning("The resume is not exact: it skips the rest of the checkpoint's last epoch.")
        for counts in (epochs["total"], epochs["current"], batches["total"]):
            counts.update(dict.fromkeys(counts, counts["started"]))
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def check_stepped(trainer: Trainer) -> None:
    """Catch a `training_step` that only returns its loss, which Lightning drops under manual optimisation."""
    if not trainer.global_step:
        raise BadInput("An epoch took no gradient step. A subclass should override loss, and not training_step.")


def check_plugin_weights(parts: Iterable[Any]) -> None:
    for part in parts:
        if isinstance(part, PluginState) and isinstance(part.plugin, Plugin):  # a plain module has no setup
            part.check_weights()


def settings_of(data: "RolloutDataModule") -> dict[str, Any]:
    return {key: getattr(data, key) for key in (*FIXED, *FIXED_FOR_TARGETS)}


def check_settings_unchanged(data: "RolloutDataModule", at_start: dict[str, Any]) -> None:
    for key, value in settings_of(data).items():
        if value != at_start[key]:
            raise BadInput(
                f"data.{key} was changed during the fit, which reads it only at its start. To change it, pause the "
                "run and resume it with the new value."
            )


def keep_own_buffers(trainer: Trainer) -> None:
    """Stop DDP from overwriting each rank's buffers at a process's first step, or a resumed run would differ."""
    if isinstance(model := trainer.strategy.model, DistributedDataParallel):
        model.require_forward_param_sync = False


def share_buffers(trainer: Trainer, model: Any) -> None:
    """Copy rank 0's buffers to every rank, since only those are saved. Plug-ins' buffers are saved for each rank."""
    if trainer.world_size > 1:
        per_rank = {id(buffer) for plugin in model.plugins.values() for buffer in plugin.buffers()}
        buffers = [buffer for buffer in model.buffers() if id(buffer) not in per_rank]
        for buffer, first in zip(buffers, trainer.strategy.broadcast([own.cpu() for own in buffers]), strict=True):
            buffer.copy_(first)


def enable_find_unused_parameters(trainer: Trainer) -> None:
    """Let DDP accept steps that leave weights unused. Lightning has no public setting for it on a built Trainer.

    This also stops DDP from rebuilding its gradient buckets after a process's first step. With three or more ranks,
    rebuilding changes the order of the all-reduce's sum, so a resumed run would round differently.
    """
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True
