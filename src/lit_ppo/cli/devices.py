"""The threads, the accelerator and the strategy of a run."""

import logging
import os
import re
from typing import Any

import torch
from pytorch_lightning.accelerators import CUDAAccelerator, MPSAccelerator

from lit_ppo.runs.threads import choose_threads, is_worth_a_gpu
from lit_ppo.support.errors import BadInput, plural

log = logging.getLogger(__name__)


def build_and_choose_threads(model: Any, spec: Any) -> None:
    """Build the model on one thread, so that its initial weights do not depend on the number of cores."""
    available = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    model.build_once(spec)
    choose_threads(model, available)


def choose_accelerator(options: dict[str, Any], model: Any, data: Any) -> str:
    """Keep a small network on the CPU. Several devices or nodes, a list of devices, or bfloat16 all ask for GPUs."""
    if options["accelerator"] != "auto" or not str(options["devices"]).isdigit():
        return options["accelerator"]
    devices = int(options["devices"])
    if devices > 1 or options["num_nodes"] > 1:
        if 0 < (gpus := CUDAAccelerator.auto_device_count()) < devices:
            raise BadInput(
                f"trainer.devices is {devices}, but this process sees only {plural(gpus, 'GPU')}. "
                "Lower it, or add --trainer.accelerator cpu to run the ranks on the CPU."
            )
        if MPSAccelerator.is_available():
            log.info("DDP cannot use Apple's GPU, so the ranks run on the CPU.")
            return "cpu"
    elif options["precision"] in (None, 32, "32", "32-true") and _has_gpu() and not _is_worth_a_gpu(model, data):
        log.info("This network is faster on the CPU. To use the GPU anyway, add --trainer.accelerator gpu.")
        return "cpu"
    return "auto"


def check_strategy(strategy: Any) -> None:
    if isinstance(strategy, str) and re.search("spawn|fork|notebook|fsdp|deepspeed", strategy):
        raise BadInput(f"trainer.strategy {strategy} is not supported: use auto or ddp.")


def _has_gpu() -> bool:
    return CUDAAccelerator.is_available() or MPSAccelerator.is_available()


def _is_worth_a_gpu(model: Any, data: Any) -> bool:
    envs = data.open_envs().unwrapped  # the one rank would use the first GPU, which is already the current one
    build_and_choose_threads(model, data.spec)
    size = data.minibatch_size or data.num_envs * data.rollout_steps // data.num_minibatches
    return str(getattr(envs, "device", "cpu")) not in ("cpu", "None") or is_worth_a_gpu(model, size)
