"""Ending all ranks when one of them ends, with its cause.

No library does that. A rank may end before DDP starts, or while the others are in a rollout, and NCCL does not notice
a dead process. srun lets the other ranks hang, torchrun ends only those of its own node, and torch's store does not
tell when a client has gone. So rank 0 keeps a connection to each rank. A rank sends why it ends, and rank 0 passes that
on. A connection that closes without a message means that its process was killed.
"""

import atexit
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, NoReturn, Self

import psutil
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lit_ppo.cli import launchers
from lit_ppo.runs.callbacks.shutdown import Shutdown, Stopped, exit_code_of
from lit_ppo.support.errors import DISK_FAULTS, BadInput, TrainingError, is_machine_fault, note_ending, one_line
from lit_ppo.support.sharing import shareable

GRACE_SECONDS = 3  # for a rank to end by itself once another has
CLEANUP_SECONDS = 60  # extra time for a rank that is already shutting down, since W&B may be uploading
REFUSAL_SECONDS = 20  # how long a rank that failed early waits for the others to start, to tell them
LONGEST_MESSAGE = 600


class Ending(NamedTuple):
    rank: int | None  # None if the message names the rank
    code: int
    message: str


class Ranks:
    """This process's connections to the other ranks. Leaving its block waits for them, and prints why the run ended."""

    def __init__(self, shutdown: Shutdown, program: list[str], trains: bool) -> None:
        self.shutdown = shutdown
        self.exit_code = 0
        self.is_machine_fault = False  # whether the run failed for a reason that passes, such as a full disk
        self._rank = int(os.environ.get("LOCAL_RANK", 0))
        self._trainer: Trainer | None = None
        self._checkpoint: str | None = None
        self._program = " ".join(program)
        self._connections: dict[int, Connection] = {}
        self._children: list[psutil.Popen] = []
        self._threads: list[threading.Thread] = []
        self._heard: list[Ending] = []
        self._ending: Ending | None = None
        self._is_printed = False
        self._has_heard = threading.Event()
        self._is_closing = threading.Event()
        to_parent = launchers.inherited()
        self._is_child = bool(to_parent)
        self._must_meet = trains and not to_parent
        self._connect(to_parent)

    def join(self, trainer: Trainer, checkpoint: Path | None) -> None:
        """Connect to the ranks that a launcher has started."""
        self._trainer = trainer
        self._rank = trainer.global_rank
        if trainer.is_global_zero and checkpoint:  # without a run_dir, only rank 0 knows the folder's name
            self._checkpoint = str(checkpoint)
        must_meet, self._must_meet = self._must_meet, False
        environment = launchers.environment_of(trainer)
        if must_meet and environment and environment.creates_processes_externally:
            with self.shutdown.held():
                connections, self._store = launchers.meet(environment)
                self._connect(connections)

    def start_others(self, trainer: Trainer) -> None:
        """Start this node's other ranks, unless a launcher has."""
        environment = launchers.environment_of(trainer)
        if environment and not environment.creates_processes_externally:
            for rank, connection, child in launchers.start(environment, trainer.num_devices):
                self._children.append(child)
                self._connect({rank: connection})
            atexit.register(psutil.wait_procs, self._children, GRACE_SECONDS)

    def advice(self, options: str = "") -> str:
        """Return a space and a sentence that says how to resume, or "" if the run does not save."""
        if self._checkpoint and Path(self._checkpoint).exists():
            return f" To go on: python {self._program} fit --ckpt_path {self._checkpoint}{options}"
        return " It has no checkpoint yet, so run the same command again." if self._checkpoint else ""

    def finish(self, code: int) -> None:
        """End with this exit code, and with nothing to tell the other ranks."""
        self.exit_code = code

    def decline(self, reason: str) -> None:
        """End the run because there is nothing to train."""
        self._end(Ending(self._rank, 0, reason))

    def fail(self, error: BaseException) -> None:
        """End the run on this error."""
        self.shutdown.defer()
        if isinstance(error, Stopped):
            self._end(Ending(None, error.exit_code, str(error)))
        elif self._connections and not is_explained(error) and self._has_heard.wait(1):
            self._end(self._heard[0])  # a collective failed because that rank had left
        else:
            self._is_printed = not is_explained(error)  # as a traceback
            self.is_machine_fault = is_machine_fault(error)
            code = 2 if isinstance(error, BadInput | MisconfigurationException) else 1
            ending = Ending(self._rank, code, report_failure(error))
            self._end(ending)
            if not self._connections:
                self._print(ending)  # now, since closing the envs may hang

    def abort(self, number: int) -> NoReturn:
        """End the run on a second signal. Every write is atomic, so the last checkpoint is whole."""
        message = f"A second signal ({signal.Signals(number).name}) ended the run without a save.{self.advice()}"
        self._exit(Ending(None, exit_code_of(number), message))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, frames: TracebackType | None
    ) -> bool:
        self.shutdown.defer()
        if self._must_meet and (self._ending or isinstance(error, Exception | Stopped)):
            self._meet_to_refuse()
        # A process that is alone leaves its errors to the caller.
        is_handled = isinstance(error, Stopped) or (isinstance(error, Exception) and bool(self._connections))
        is_handled &= self._ending is None  # an error while cleaning up must not hide the first one
        if error and is_handled:
            self.fail(error)
        elif error and self._ending is None:
            self._is_printed = True
            self._end(Ending(self._rank, 1, f"The process ended with {one_line(error)}."))
        self._is_closing.set()
        self._send(None)
        self._wait_for_others()
        if self._ending:
            launchers.kill(self._children)
            self._print(self._ending)
        self._disconnect()
        return is_handled

    def _wait_for_others(self) -> None:
        """Stay until rank 0 has finished writing, since a launcher may kill all ranks when one exits."""
        if 0 in self._connections:
            self._threads[0].join(CLEANUP_SECONDS if self._ending else None)
        deadline = time.monotonic() + GRACE_SECONDS + 2
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _meet_to_refuse(self) -> None:
        """Connect without a Trainer, to tell the other ranks why this one failed during start-up."""
        with suppress(RuntimeError):  # this rank's own error says more than a failure to meet
            if environment := launchers.environment_of_launcher():
                self._rank = environment.global_rank()
                connections, self._store = launchers.meet(environment, REFUSAL_SECONDS)
                self._connect(connections)
                if self._ending:
                    self._end(self._ending._replace(rank=self._rank))

    def _connect(self, connections: dict[int, Connection]) -> None:
        self._connections = self._connections | connections
        for rank, connection in connections.items():
            self._threads.append(threading.Thread(target=self._listen, args=(rank, connection), daemon=True))
            self._threads[-1].start()
        if connections:
            if hasattr(os, "fork"):  # a forked worker would keep a dead rank's connection open
                os.register_at_fork(after_in_child=self._disconnect)
            self._send({"checkpoint": self._checkpoint})

    def _disconnect(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _send(self, message: Ending | dict[str, str | None] | None) -> None:
        """Send the checkpoint's path, an `Ending`, or None once this rank has finished."""
        for connection in self._connections.values():
            with suppress(OSError):  # `_listen` reports a rank that is gone
                connection.send_bytes(json.dumps(message).encode())

    def _listen(self, rank: int, connection: Connection) -> None:
        try:
            while (message := json.loads(connection.recv_bytes())) is not None:
                if isinstance(message, dict):
                    self._checkpoint = self._checkpoint or message["checkpoint"]
                else:
                    self._hear(Ending(*message))
        except (EOFError, OSError):
            self._is_child = False  # nobody else may be left to print
            self._hear(Ending(None, 1, f"Rank {rank} was killed or crashed, so the run has ended.{self.advice()}"))

    def _hear(self, ending: Ending) -> None:
        self._heard.append(ending)
        if self._heard[0] is ending:
            self._has_heard.set()
            if 0 not in self._connections:  # this is the rank that the others are connected to
                self._send(ending)
            threading.Thread(target=self._exit_unless_closing, daemon=True).start()

    def _exit_unless_closing(self) -> None:
        if not self._is_closing.wait(GRACE_SECONDS):
            is_cleaning_up = self._ending or (self._trainer and self._trainer.interrupted)
            if not (is_cleaning_up and self._is_closing.wait(CLEANUP_SECONDS)):
                self._exit(self._ending or self._heard[0])

    def _end(self, ending: Ending) -> None:
        self._ending = ending
        self.exit_code = ending.code
        note_ending(ending.message)
        self._send(ending)

    def _exit(self, ending: Ending) -> NoReturn:
        try:
            self._end(ending)
            self._send(None)
            launchers.kill(self._children)
            self._print(ending)
            for worker in multiprocessing.active_children():  # one that hangs with the GIL cannot exit by itself
                worker.kill()
        finally:
            os._exit(ending.code)

    def _print(self, ending: Ending) -> None:
        """Print the cause once, unless rank 0 prints it to the same terminal or reports the same cause."""
        is_mine = ending.rank == self._rank
        is_repeat = is_mine and self._rank > 0 and ending._replace(rank=0) in self._heard
        if not (self._is_printed or self._is_child or is_repeat):
            self._is_printed = True
            is_named = ending.rank is None or (is_mine and self._rank == 0)
            message = ending.message if is_named else f"Rank {ending.rank}: {ending.message}"
            with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`
                prefix = "Error: " if ending.code in (1, 2) else ""
                print(prefix + message, file=sys.stderr if ending.code else sys.stdout, flush=True)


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
