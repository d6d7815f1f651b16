"""What is printed to the terminal, and what is hidden."""

import io
import logging
import os
import sys
import traceback
import warnings

from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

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
    """Show our messages, once for all ranks. Hide Lightning's tips and device report."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cluster shells often have an ASCII locale
    ours = logging.getLogger("lit_ppo")
    ours.handlers, ours.propagate = [_TqdmHandler()], False
    ours.setLevel(logging.INFO)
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
