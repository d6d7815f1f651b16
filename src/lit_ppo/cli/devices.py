"""Threads, the DDP strategy, and the processes of a run."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CUDAAccelerator, MPSAccelerator
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from lit_ppo.runtime.threads import choose_threads
from lit_ppo.support.errors import BadInput


@contextmanager
def choosing_threads(model: nn.Module) -> Iterator[None]:
    """Goes round building the model, which is done on one thread so that its first weights are the same anywhere."""
    available = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    yield
    choose_threads(model, available)


def would_take_a_gpu(options: dict[str, Any]) -> bool:
    """Without having been asked to. Naming cards, or asking for all of them or for bfloat16, counts as asking."""
    is_count = str(options["devices"]).isdigit()
    is_open = options["accelerator"] == "auto" and is_count and options["precision"] in (None, 32, "32", "32-true")
    return is_open and (CUDAAccelerator.is_available() or MPSAccelerator.is_available())


def check_strategy(strategy: Any) -> None:
    if isinstance(strategy, str) and any(
        word in strategy for word in ("spawn", "fork", "notebook", "fsdp", "deepspeed")
    ):
        raise BadInput(f"trainer.strategy {strategy} is not supported: use auto or ddp.")


def check_processes(trainer: Trainer, plugins: list[Any]) -> None:
    """Otherwise each process that torchrun or srun started would train alone, or wait for ranks that never come."""
    if not isinstance(trainer.strategy, DDPStrategy | SingleDeviceStrategy):
        raise BadInput(f"trainer.strategy {type(trainer.strategy).__name__} is not supported: use auto or ddp.")
    if any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        return  # the user has said who starts the processes
    if trainer.world_size == 1 and not TorchElasticEnvironment.detect() and "SLURM_STEP_ID" not in os.environ:
        return  # a batch script has SLURM's variables even without srun
    for launcher, environment in (("torchrun", TorchElasticEnvironment), ("SLURM", SLURMEnvironment)):
        if environment.detect():
            if (started := environment().world_size()) != trainer.world_size:
                raise BadInput(
                    f"{launcher} has {started} process(es) for this run, but trainer.num_nodes x trainer.devices is "
                    f"{trainer.num_nodes} x {trainer.num_devices}. Set them to the nodes, and the processes on each."
                )
            return


def is_child(trainer: Trainer) -> bool:
    """Whether Lightning started this rank. If one exits non-zero, Lightning kills rank 0 even while it is saving."""
    return (
        isinstance(getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment)
        and trainer.local_rank > 0
    )


def abandon_children(trainer: Trainer) -> None:
    """After a failure that only this rank knows of, end the ranks that it started, which would wait for it."""
    launcher = trainer.strategy.launcher
    if launcher is not None and getattr(launcher, "procs", None):
        sys.stdout.flush()
        launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(1)  # before Lightning notices, and kills this process with another exit code
