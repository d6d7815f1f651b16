"""One progress bar for all runs on a terminal, and plain lines anywhere else."""

import shutil
import sys
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager

from tqdm import tqdm

from lit_ppo.runs.callbacks.progress import SECONDS_BETWEEN_LINES
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.errors import printable
from lit_ppo.tools.experiments.pool import Job

CLEAR_LINE = "\r\x1b[K"


class Display(AbstractContextManager):
    """Prints the progress. tqdm only formats it, since forked jobs would inherit a live bar's thread and lock."""

    def __init__(self, noun: str, total: int, done: int) -> None:
        self.noun, self.total, self.done = noun, total, done
        self._initial = done
        self._is_terminal = sys.stdout.isatty()
        self._started = self._printed = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._write("")

    def ended(self, text: str, done: int | None = None) -> None:
        """Print a line about a job that has ended. `done` counts those of other machines too."""
        self.done = self.done + 1 if done is None else done
        self._printed = time.monotonic()
        self._write("".join(f"{printable(line)}\n" for line in f"[{self.done}/{self.total}] {text}".split("\n")))

    def update(self, running: Iterable[Job]) -> None:
        now = time.monotonic()
        if not self._is_terminal and now - self._printed < SECONDS_BETWEEN_LINES:
            return
        shares = [_share_done(RunFolder(job.folder)) for job in running]
        bar = "|{bar}|" if self._is_terminal else " "
        line = tqdm.format_meter(
            min(self.done + sum(shares), self.total),
            self.total,
            now - self._started,
            ncols=shutil.get_terminal_size().columns - 1 if self._is_terminal else None,
            ascii=sys.stdout.encoding.lower() != "utf-8",
            bar_format=f"{{percentage:3.0f}}%{bar} {self.done}/{self.total} {self.noun}, {{remaining}} left{{postfix}}",
            postfix=f"training at {' '.join(f'{share:.0%}' for share in shares[:8])}" if shares else "",
            initial=self._initial,
        )
        self._printed = now
        self._write(line if self._is_terminal else f"{line}\n")

    def _write(self, text: str) -> None:
        print(CLEAR_LINE + text if self._is_terminal else text, end="", flush=True)


def _share_done(folder: RunFolder) -> float:
    steps = folder.metrics_file.last_step()
    return steps and min(steps / folder.metadata().get("total_steps", steps), 1.0)
