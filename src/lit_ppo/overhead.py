"""Trimming what Lightning, Python and the C library spend on each step. None of it changes a result."""

import ctypes
import gc
import inspect
import platform
from contextlib import nullcontext
from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.profilers import PassThroughProfiler

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for them


class LeanModule(LightningModule):
    """Lightning spends longer between two steps than a small compiled step takes. This halves that."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if inspect.isfunction(step := vars(cls).get("training_step")):
            vars(step)["__signature__"] = inspect.signature(step)  # which Lightning reads at each step

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # set twice for every hook, and a Module is slow to set an attribute
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def on_train_start(self) -> None:
        if type(self.trainer.profiler) is PassThroughProfiler:
            self.trainer.profiler = _NoProfiler()
        _keep_freed_memory()
        gc.freeze()  # or the collector would keep walking through all that torch has imported

    def on_train_end(self) -> None:
        gc.unfreeze()


class _NoProfiler(PassThroughProfiler):
    _NOTHING = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._NOTHING


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, so each step would fault its activations' pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it takes
        mallopt(M_TRIM_THRESHOLD, 2**28)
