"""What a run prints: its log, with one bar over env steps on a terminal and plain lines anywhere else."""

import io
import logging
import os
import sys
import time
import warnings

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.utilities import rank_zero_only
from tqdm import tqdm

from lit_ppo.runs.internals import data_of, model_of

log = logging.getLogger(__name__)

BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps{postfix}"
SECONDS_BETWEEN_LINES = 30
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


class Progress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None
        self._eval_return: float | None = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False  # Lightning does this on every rank but the first

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = data_of(trainer).history.env_steps
        self._started = self._printed = time.monotonic()
        if self._enabled and sys.stdout.isatty():
            self._bar = tqdm(
                total=data_of(trainer).total_steps,
                initial=self._first_step,
                file=sys.stdout,
                bar_format=BAR,
                unit_scale=True,
                dynamic_ncols=True,
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._enabled:
            return
        data = data_of(trainer)
        row = model_of(trainer).epoch_log.row
        now = time.monotonic()
        steps = data.history.env_steps
        if (score := row.get("eval/return")) is not None:
            self._eval_return = score
        returns = {"return": row["episode/return"], "cost": row["episode/cost"] or None, "eval": self._eval_return}
        speed = (steps - self._first_step) / max(now - self._started, 1e-9)
        left = tqdm.format_interval(max(data.total_steps - steps, 0) / max(speed, 1e-9))
        parts = [f"{name} {short(value)}" for name, value in returns.items() if value is not None]
        status = ", ".join([*parts, f"{speed:,.0f} steps/s", f"{left} left"])

        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(min(steps, data.total_steps) - self._bar.n)
        elif score is not None or self._printed == self._started or now - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = now
            log.info(f"{min(data.progress, 1):4.0%}  {steps:,}/{data.total_steps:,} steps, {status}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


def short(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
