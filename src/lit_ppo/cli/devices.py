"""Threads, the DDP strategy, and the processes of a run."""

import os
import re
import signal
import sys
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

from lit_ppo.runtime.threads import choose_threads
from lit_ppo.support.errors import BadInput


def build_and_choose_threads(model: Any, spec: Any) -> None:
    """Build the model on one thread, so that its initial weights do not depend on the number of cores."""
    available = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    model.build(spec)
    choose_threads(model, available)


def auto_selects_gpu(options: dict[str, Any]) -> bool:
    """Return whether Lightning would pick a GPU unasked. Listing devices, or choosing bfloat16, counts as asking."""
    is_auto = options["accelerator"] == "auto" and str(options["devices"]).isdigit()
    is_float32 = options["precision"] in (None, 32, "32", "32-true")
    return is_auto and is_float32 and (CUDAAccelerator.is_available() or MPSAccelerator.is_available())


def check_strategy(strategy: Any) -> None:
    if isinstance(strategy, str) and re.search("spawn|fork|notebook|fsdp|deepspeed", strategy):
        raise BadInput(f"trainer.strategy {strategy} is not supported: use auto or ddp.")


def check_processes(trainer: Trainer, plugins: list[Any]) -> None:
    """Refuse a world size other than torchrun's or srun's: each process would train alone, or wait for ever."""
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
    """Return whether Lightning started this rank. If one exits non-zero, Lightning kills rank 0 even mid-save."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return isinstance(environment, LightningEnvironment) and trainer.local_rank > 0


def kill_children(trainer: Trainer) -> None:
    """Kill the ranks that this one started. After a failure on this rank alone, they would wait for ever."""
    launcher = trainer.strategy.launcher
    if launcher is not None and getattr(launcher, "procs", None):
        sys.stdout.flush()
        launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(1)  # before Lightning notices, and kills this process with another exit code
