"""What `fit` prints: its log, how a run has ended, and why one has failed."""

import io
import logging
import os
import sys
import traceback
import warnings

from pytorch_lightning import Trainer
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

from lit_ppo.cli.resume import Changes, FolderPlan
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runs.callbacks.progress import short
from lit_ppo.support.errors import DISK_FAULTS, BadInput, TrainingError, one_line
from lit_ppo.support.sharing import shareable

LONGEST_MESSAGE = 600
IRRELEVANT_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",  # between Lightning and torch
    r".*GPU available but not used",
    r".*`srun` command is available",
)


class _TqdmHandler(logging.Handler):
    @rank_zero_only
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stdout)
            sys.stdout.flush()
        except BrokenPipeError:
            # Ctrl-C also ends a `| tee`. The run must still save, so discard its output.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def set_up_terminal() -> None:
    """Show our messages and a profiler's, once for all ranks. Hide Lightning's tips and device report."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cluster shells often have an ASCII locale
    for name in ("lit_ppo", "pytorch_lightning.profilers"):  # a profiler logs its report
        logger = logging.getLogger(name)
        logger.handlers = [_TqdmHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for pattern in IRRELEVANT_WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def is_explained(error: BaseException) -> bool:
    """Return whether the error's message is all that the user needs."""
    is_disk_error = isinstance(error, OSError) and error.errno in DISK_FAULTS
    return is_disk_error or isinstance(error, TrainingError | BadInput | MisconfigurationException)


def report_failure(error: BaseException) -> str:
    """Print the traceback of a bug in an env or a loss, and return the message for the run to end with."""
    if not is_explained(error):
        _print_traceback(error)
        return one_line(error)
    if isinstance(error, TrainingError) and not isinstance(error.__cause__, BadInput | TrainingError | None):
        _print_traceback(error.__cause__)
    # The text of our own errors is bounded where they are made.
    message = str(error) if isinstance(error, TrainingError | BadInput) else _shorten(str(error))
    return " ".join([message, *map(_shorten, getattr(error, "__notes__", [])[:3])])


def _print_traceback(error: BaseException) -> None:
    print(shareable("".join(traceback.format_exception(error)), is_message=True), end="", file=sys.stderr)


def _shorten(text: str) -> str:
    text = shareable(text, is_message=True)
    return text if len(text) <= LONGEST_MESSAGE else f"{text[:LONGEST_MESSAGE]}..."


def reason_not_to_train(trainer: Trainer, data: RolloutDataModule, plan: FolderPlan, changes: Changes) -> str | None:
    steps = plan.start.env_steps if plan.start else 0
    epochs = plan.start.epochs if plan.start else 0
    if steps >= data.total_steps:
        return f"This run is already finished, at {steps:,} steps. A larger --data.total_steps trains it further."
    if plan.is_rerun and not changes and plan.identity.get("finished_at") == steps:
        return f"A callback finished this run at {steps:,} steps. To train it further, give its --ckpt_path."
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= epochs:
        return f"This run is paused after {epochs} epochs. Add --trainer.max_epochs -1 to let it finish."
    return None


def unfinished(data: RolloutDataModule, is_signalled: bool, advice: str) -> str:
    return f"{'Stopped' if is_signalled else 'Paused'} after {_progress(data)}.{advice}"


def finished(model: PPO, data: RolloutDataModule, evaluation_episodes: int, plan: FolderPlan) -> str:
    if (score := model.epoch_log.row.get("eval/return")) is not None:
        result = f"Score {short(score)} over {evaluation_episodes} evaluation episodes."
    elif (score := data.history.metrics()["episode/return"]) is not None:
        result = f"Score {short(score)} over the last {len(data.history.episodes)} training episodes."
    else:
        result = "No episode ended, so there is no score."
    for key, limit in model.signals.limits.items():
        if (total := data.history.metrics().get(f"episode/{key}")) is not None:
            result += f" Training episodes {key} {short(total)}, against a limit of {limit:g}."
    return f"Finished {_progress(data)}. {result} The run is in {plan.folder.path}"


def _progress(data: RolloutDataModule) -> str:
    return f"{data.history.env_steps:,} steps in {data.history.seconds:.0f} s"
