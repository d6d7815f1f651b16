"""Running jobs, each in a process of its own so that a crash ends only that job: here, or as a SLURM job array."""

import gc
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import NamedTuple, Self

import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper
from tqdm import tqdm

from lit_ppo.envs.conventions import registration_of, restore_registration
from lit_ppo.envs.workers import STOP_SIGNALS
from lit_ppo.runs.callbacks.progress import SECONDS_BETWEEN_LINES
from lit_ppo.runs.callbacks.shutdown import Stopped
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.errors import ending_listeners, note_ending, one_line, printable, shorten
from lit_ppo.support.stop_signals import blocked, exit_with_parent, has_posix_signals, install

# A forked process has no imports to wait for, which saves seconds a run. Only Linux forks safely.
CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")
LOG = "output.log"
POLL_SECONDS = 1.0
MACHINE_FAULT = 75  # the exit code of a job that a fault of the machine has stopped, as in sysexits.h

CLEAR_LINE = "\r\x1b[K"

SCRIPT = """#!/bin/bash
#SBATCH --array=0-{last}{throttle}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={devices}
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

cd {directory} || exit 1
case "$SLURM_ARRAY_TASK_ID" in
{cases}
  *) echo "Submit this script with sbatch. It has the tasks 0 to {last}." >&2; exit 2 ;;
esac

mkdir -p -- "$run"
srun {program} fit "$@" >> "$run/{log}" 2>&1
status=$?
# The run has saved before its time limit, and the same task continues it.
if [ $status -eq 143 ]; then scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"; fi
exit $status
"""


@dataclass(eq=False)
class Job:
    name: str
    arguments: list[str]
    folder: Path  # where its output is kept
    devices: int | None = 1  # how many GPUs to show it, or None for all
    envs: Sequence[str] = ()  # the names of the envs that it makes


class Outcome(NamedTuple):
    job: Job
    code: int  # the exit code, or minus the signal that killed it
    reason: str  # the error that it ended with, or else the last line that it printed

    @property
    def was_killed(self) -> bool:
        return self.code < 0 or self.code in (130, 143)

    @property
    def has_failed(self) -> bool:
        """Whether the job ended on an error of its own."""
        return self.code not in (0, MACHINE_FAULT, 130, 143)


class Pool:
    """Inside its block, a stop signal is passed on to the jobs, and raises `Stopped` once they have saved and ended."""

    def __init__(self, function: Callable[[list[str]], int], size: int) -> None:
        self.function, self.size = function, size
        self.running: dict[Job, _Started] = {}
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")  # starting CUDA would keep forked processes from using it
        self._gpus = range(torch.cuda.device_count()) if chosen is None else chosen.replace(",", " ").split()
        self._signal: int | None = None

    def __enter__(self) -> Self:
        self._handlers = install(dict.fromkeys(STOP_SIGNALS, self._pass_on))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not (received := self._signal):  # jobs are left only if the block has raised
            self._pass_on(signal.SIGTERM)
        for started in self.running.values():
            started.process.join()
        install(self._handlers)
        if received and kind is None:  # it came after the last job
            raise Stopped(received)

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.size and self._signal is None

    def start(self, job: Job) -> None:
        """Start the job on the GPUs that have the fewest others."""
        load = Counter(gpu for started in self.running.values() for gpu in started.gpus)
        gpus = sorted(map(str, self._gpus), key=load.__getitem__)[: job.devices] if job.devices else []
        job.folder.mkdir(parents=True, exist_ok=True)
        with (job.folder / LOG).open("ab") as log:
            log_start = log.tell()
        specs = [spec for name in job.envs if (spec := registration_of(name))]
        registrations = CloudpickleWrapper(specs.copy)  # type: ignore[type-var]
        context = multiprocessing.get_context("fork") if CAN_FORK else multiprocessing.get_context("spawn")
        errors, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run, args=(self.function, job, gpus, self.size, registrations, sender))
        with closing(sender), blocked(STOP_SIGNALS):  # until `fit` has its own handlers
            process.start()
            self.running[job] = _Started(process, gpus, log_start, errors)

    def wait(self) -> list[Outcome]:
        """Wait a moment, and return the jobs that have ended."""
        wait([started.process.sentinel for started in self.running.values()], POLL_SECONDS)
        ended = [job for job, started in self.running.items() if started.process.exitcode is not None]
        outcomes = [self.running.pop(job).outcome(job) for job in ended]
        if self._signal and not self.running:
            raise Stopped(self._signal)
        return [] if self._signal else outcomes

    def run(self, jobs: Iterable[Job]) -> Iterator[list[Outcome]]:
        """Run all the jobs, and yield what each `wait` returns."""
        waiting = list(jobs)[::-1]
        while waiting or self.running:
            while waiting and self.has_room:
                self.start(waiting.pop())
            yield self.wait()

    def _pass_on(self, number: int, frame: FrameType | None = None) -> None:
        self._signal = self._signal or number
        if number == signal.SIGINT and not has_posix_signals():
            return  # the console has sent Ctrl-C to the jobs too, and `os.kill` would end them before they save
        for started in list(self.running.values()):
            if started.process.pid and started.process.exitcode is None:
                os.kill(started.process.pid, number)


class _Started(NamedTuple):
    process: BaseProcess
    gpus: list[str]
    log_start: int  # where this attempt's output begins
    errors: Connection

    def outcome(self, job: Job) -> Outcome:
        code = self.process.exitcode or 0
        message = ""
        with closing(self.errors), suppress(EOFError, BrokenPipeError):
            while self.errors.poll():
                message = self.errors.recv()
        if code > 0 and message:
            return Outcome(job, code, message)
        if code < 0:
            return Outcome(job, code, f"It was killed ({signal.strsignal(-code)}).")
        lines = []
        with suppress(OSError):
            lines = (job.folder / LOG).read_bytes()[self.log_start :].decode(errors="replace").strip().splitlines()
        return Outcome(job, code, shorten(lines[-1]) if lines else f"Its exit code was {code}.")


def _run(
    function: Callable[[list[str]], int],
    job: Job,
    gpus: list[str],
    pool_size: int,
    registrations: Callable[[], list[EnvSpec]],
    errors: Connection,
) -> None:
    """Make this process like one that a shell has started, with its share of the machine, and run the job."""
    gc.freeze()  # the parent's garbage may own threads, as an EnvPool does, and freeing it here would crash
    install(dict.fromkeys(STOP_SIGNALS, signal.SIG_DFL))
    threading.Thread(target=exit_with_parent, daemon=True).start()  # or it would keep its folder locked
    multiprocessing.set_start_method(None, force=True)
    with (job.folder / LOG).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    for name in ("WANDB_RUN_ID", "WANDB_SERVICE"):  # each run needs its own
        os.environ.pop(name, None)
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // pool_size, 1))
    for spec in registrations():  # a spawned process lacks the ids that the script registered
        restore_registration(spec, spec.id)
    ending_listeners[:] = [errors.send]
    try:
        sys.exit(function(job.arguments))
    except Exception as error:
        note_ending(one_line(error))
        raise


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
            ascii=not self._is_terminal or sys.stdout.encoding.lower() != "utf-8",  # a StringIO has no encoding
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


def script(jobs: list[Job], program: list[str], nodes: int, devices: int, at_a_time: int | None) -> str:
    return SCRIPT.format(
        last=len(jobs) - 1,
        throttle=f"%{at_a_time}" if at_a_time else "",
        nodes=nodes,
        devices=devices,
        directory=shlex.quote(str(Path.cwd())),
        cases="\n".join(
            f"  {index}) run={shlex.quote(str(job.folder))}; set -- {shlex.join(job.arguments)} ;;"
            for index, job in enumerate(jobs)
        ),
        program=shlex.join(program),
        log=LOG,
    )
