"""The Trainer of a run: its callbacks, its loggers and its accelerator, and the options that it cannot have."""

import logging
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.accelerators import CUDAAccelerator, MPSAccelerator
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lit_ppo.cli import launchers
from lit_ppo.cli.parser import Built
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runs.callbacks.checkpoint import AtomicIO, RunCheckpoint
from lit_ppo.runs.callbacks.progress import Progress
from lit_ppo.runs.callbacks.run_logger import RunLogger
from lit_ppo.runs.callbacks.shutdown import Shutdown, TimeLimit
from lit_ppo.runs.callbacks.tracking import MetricsLogger
from lit_ppo.runs.lifecycle import check_trainer
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.threads import choose_threads, is_worth_a_gpu
from lit_ppo.support.errors import BadInput, one_line, plural
from lit_ppo.tools.video_callback import Videos

log = logging.getLogger(__name__)


def make_trainer(
    built: Built,
    folder: RunFolder,
    shutdown: Shutdown,
    tracker: Callable[[], Logger],
    run_entry: Callable[[], dict[str, Any]],
) -> Trainer:
    """Return the Trainer that the options in `built` ask for, with the run's own callbacks and loggers added.

    Args:
        tracker: Makes the W&B logger, if that is wanted.
        run_entry: Gives what a checkpoint records of the run.
    """
    options = built.trainer_options.copy()
    options["accelerator"] = _choose_accelerator(options, built.model, built.data)
    plugins = _as_list(options["plugins"])
    root = options["default_root_dir"] or folder.path
    try:
        videos = [Videos(built.evaluation, folder)] if built.evaluation.video else []
        callbacks = [built.evaluation, *videos, shutdown, *_as_list(options["callbacks"])]
        if options["max_time"] is not None:
            callbacks.append(TimeLimit(options.pop("max_time")))
        if options["enable_progress_bar"] is not False:
            callbacks.append(Progress())
        if saves_checkpoints(options):
            callbacks.append(RunCheckpoint(built.checkpoint, folder, run_entry))
        loggers = _loggers(options["logger"], folder, None if built.wandb.mode == "disabled" else tracker)
        options |= {
            "callbacks": callbacks,
            "plugins": launchers.with_environment(plugins, options["num_nodes"]),
            "logger": [*loggers, MetricsLogger(folder, root)],
            "default_root_dir": root,
            "max_epochs": -1 if options["max_epochs"] is None else options["max_epochs"],
        }
        trainer = Trainer(**options)
    except BadInput:
        raise
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise BadInput(f"The trainer options cannot be used ({one_line(error)})") from error
    trainer.strategy.checkpoint_io = AtomicIO()
    check_trainer(trainer)
    launchers.check_processes(trainer, plugins)
    return trainer


def _loggers(given: Any, folder: RunFolder, tracker: Callable[[], Logger] | None) -> list[Logger]:
    """Lightning's own loggers take W&B's place, and a `RunLogger` works beside it."""
    loggers = [logger for logger in _as_list(given) if isinstance(logger, Logger)]
    followers = [logger for logger in loggers if isinstance(logger, RunLogger)]
    for logger in followers:
        logger.folder = folder.path
    others = [logger for logger in loggers if not isinstance(logger, RunLogger)]
    if tracker is not None and not others and given not in (False, []):
        others.append(tracker())
    return [*others, *followers]


def saves_checkpoints(options: dict[str, Any]) -> bool:
    return options["enable_checkpointing"] is not False and not options["fast_dev_run"]


def check_trainer_options(options: dict[str, Any], written: dict[str, Any]) -> None:
    """Refuse the options under which a run could not be resumed. `written` is the same section as plain data."""
    for key, default in {"max_steps": -1, "min_steps": None, "min_epochs": None}.items():
        if options[key] != default:
            raise BadInput(f"trainer.{key} breaks resuming. Use data.total_steps, or trainer.max_epochs to pause.")
    if any(map(_stops_in_mid_epoch, _as_list(options["callbacks"]), _as_list(written["callbacks"]))):
        raise BadInput(
            "trainer.callbacks: Timer would stop in the middle of an epoch, which breaks resuming. "
            "Use trainer.max_time instead, or set the Timer's interval to epoch."
        )
    if isinstance(strategy := options["strategy"], str) and re.search("spawn|fork|notebook|fsdp|deepspeed", strategy):
        raise BadInput(f"trainer.strategy {strategy} is not supported: use auto or ddp.")


def build_and_choose_threads(model: PPO, data: RolloutDataModule) -> None:
    """Build the model on one thread, so that its initial weights do not depend on the number of cores."""
    available = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    model.build_once(data.spec)
    choose_threads(model, available)


def _choose_accelerator(options: dict[str, Any], model: PPO, data: RolloutDataModule) -> str:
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


def _has_gpu() -> bool:
    return CUDAAccelerator.is_available() or MPSAccelerator.is_available()


def _is_worth_a_gpu(model: PPO, data: RolloutDataModule) -> bool:
    envs = data.open_envs().unwrapped  # the one rank would use the first GPU, which is already the current one
    build_and_choose_threads(model, data)
    size = data.minibatch_size or data.num_envs * data.rollout_steps // data.num_minibatches
    return str(getattr(envs, "device", "cpu")) not in ("cpu", "None") or is_worth_a_gpu(model, size)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _stops_in_mid_epoch(callback: Callback, config: dict[str, Any]) -> bool:
    """Return whether the callback is a `Timer` that checks its limit after each gradient step."""
    has_limit = isinstance(callback, Timer) and callback.time_remaining() is not None
    return has_limit and config.get("init_args", {}).get("interval") == "step"
