"""Trimming what Lightning, Python and the C library spend on each step."""

import ctypes
import gc
import platform
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.utilities.model_helpers import is_overridden

from lit_ppo.speed.threads import is_small, user_chose_threads

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for them
BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_UNTIL_THE_END = ExitStack()  # what a fit has changed in the process


class LeanModule(LightningModule):
    """Lightning spends longer between two steps than a small compiled step takes. This trims that."""

    _touches_batches = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # set twice for every hook, and a Module is slow to set an attribute
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def on_train_start(self) -> None:
        trainer: Any = self.trainer
        if type(trainer.profiler) is PassThroughProfiler:
            trainer.profiler = _NoProfiler()
        _keep_freed_memory()
        undo_changes()  # in case an earlier fit could not
        gc.freeze()  # or the collector would keep walking through all that torch has imported
        _UNTIL_THE_END.callback(gc.unfreeze)
        if is_small(self) and not user_chose_threads():
            _UNTIL_THE_END.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        _skip_idle_work(trainer)
        owners = (self, trainer.datamodule)
        self._touches_batches = any(is_overridden(hook, owner) for hook in BATCH_HOOKS for owner in owners)
        transfer = type(trainer.datamodule).transfer_batch_to_device
        self._touches_batches |= not transfer.__module__.startswith("lit_ppo.")

    def on_train_end(self) -> None:
        undo_changes()

    def _call_batch_hook(self, hook_name: str, *args: Any) -> Any:
        """A batch is made on its device. Lightning would search for each hook anew at each step."""
        return super()._call_batch_hook(hook_name, *args) if self._touches_batches else args[0]


class _NoProfiler(PassThroughProfiler):
    _NOTHING = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._NOTHING


def undo_changes() -> None:
    """At a fit's end. After an exception the datamodule calls it, since a module is not told of one."""
    _UNTIL_THE_END.close()


def _skip_idle_work(trainer: Any) -> None:
    """At each step, Lightning works out anew that it has no scheduler to step, no validation and nothing to log."""
    loop, logs, logged = trainer.fit_loop.epoch_loop, trainer._logger_connector, trainer.fit_loop._results
    names = list(loop._build_kwargs({}, None, 0))  # of `training_step`'s arguments
    _replace(loop, "_build_kwargs", lambda _, *values: dict(zip(names, values, strict=False)))
    if not trainer.lr_scheduler_configs:
        _replace(loop, "update_lr_schedulers", lambda *_, **__: None)
    if not trainer.enable_validation:
        _replace(loop, "_should_check_val_fx", lambda _: False)
    end_batch, send = logs.on_batch_end, logs.update_train_step_metrics
    _replace(logs, "on_batch_end", lambda: end_batch() if logged else setattr(logged, "batch", None))
    _replace(logs, "update_train_step_metrics", lambda: send() if logged else None)


def _replace(owner: Any, method: str, function: Callable[..., Any]) -> None:
    setattr(owner, method, function)
    _UNTIL_THE_END.callback(delattr, owner, method)


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, so each step would fault its activations' pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it takes
        mallopt(M_TRIM_THRESHOLD, 2**28)
