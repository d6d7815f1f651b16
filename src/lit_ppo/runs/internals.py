"""All that lit_ppo needs of Lightning and torch beyond their public API. That is why their versions are bounded."""

import sys
from collections import ChainMap
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.parsing import collect_init_args
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lit_ppo.support.trees import to_serializable

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO

# The attribute that says whether each of these callbacks looks at its metric when an epoch ends.
CHECKS_AT_EPOCH_END = {EarlyStopping: "_check_on_train_epoch_end", ModelCheckpoint: "_save_on_train_epoch_end"}
HOOK_TABLES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
)


def received_arguments() -> dict[str, Any]:
    """Return the arguments of the constructor that calls this, and of the subclasses' that led to it, as plain data.

    Where a subclass has replaced a value, this has the one that it passed on. `hparams` has the one that it was given.
    """
    innermost_first = collect_init_args(sys._getframe(1), [], classes=(LightningModule, LightningDataModule))
    return to_serializable(ChainMap(*innermost_first))


def trainer_of(model: LightningModule) -> Trainer | None:
    return model._trainer


def model_of(trainer: Trainer) -> "PPO":
    return trainer.lightning_module  # type: ignore[return-value]


def data_of(trainer: Trainer) -> "RolloutDataModule":
    return trainer.datamodule  # type: ignore[attr-defined]


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def set_logging_step(trainer: Trainer, step: int) -> None:
    """Set the x value of what callbacks send to the loggers themselves."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def count_steps(trainer: Trainer, steps: int) -> None:
    """Add optimiser steps that Lightning has not seen to `global_step`."""
    _add(trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress, steps)


def count_batches(trainer: Trainer, batches: int) -> None:
    """Add the other minibatches of a stack to `batch_idx`, so that the epoch ends where it would without stacks."""
    _add(trainer.fit_loop.epoch_loop.batch_progress, batches)


def _add(progress: Any, number: int) -> None:
    for counts in (progress.total, progress.current):
        for name, count in vars(counts).items():
            setattr(counts, name, count + number)


def saves_in_mid_epoch(callback: object) -> bool:
    return isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps > 0


def has_hooks(owner: object) -> bool:
    """Return whether a module, a weight or an optimiser has hooks that run in a step. torch has no way to ask."""
    if isinstance(owner, Tensor):
        return bool(owner._backward_hooks or owner._post_accumulate_grad_hooks)
    return any(map(vars(owner).get, HOOK_TABLES))


def compiling_ahead_of_time() -> AbstractContextManager:
    """Within the block, torch 2.11 offers `aot_compile` too."""
    return torch._dynamo.config.patch(enable_aot_compile=True)


def leave_function_transforms() -> None:
    """When compiling fails inside `torch.func.grad`, torch stays inside it, and refuses every later backward pass."""
    while torch._C._functorch.peek_interpreter_stack() is not None:
        torch._C._functorch.pop_dynamic_layer_stack()
        torch._C._autograd._saved_tensors_hooks_enable()


def close_last_epoch(checkpoint: dict[str, Any]) -> bool:
    """Mark the checkpoint's epoch as complete, since its rollout is not saved. Return whether that skips batches."""
    if not (loop := checkpoint.get("loops", {}).get("fit_loop")):
        return False
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    is_cut = epochs["total"]["started"] > epochs["total"]["processed"] and not batches["is_last_batch"]
    for counts in (epochs["total"], epochs["current"], batches["total"]):
        counts.update(dict.fromkeys(counts, counts["started"]))
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    return is_cut


def enable_find_unused_parameters(trainer: Trainer) -> None:
    """Let DDP accept steps that leave weights unused. Lightning has no public setting for it on a built Trainer.

    This also stops DDP from rebuilding its gradient buckets after a process's first step. With three or more ranks,
    rebuilding changes the order of the all-reduce's sum, so a resumed run would round differently.
    """
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def keep_own_buffers(trainer: Trainer) -> None:
    """Stop DDP from overwriting each rank's buffers at a process's first step, or a resumed run would differ."""
    if isinstance(model := trainer.strategy.model, DistributedDataParallel):
        model.require_forward_param_sync = False
