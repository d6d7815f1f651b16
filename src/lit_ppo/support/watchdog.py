"""A script that notices a second stop signal. Its arguments are the id of the process to watch and the stop signals.

It is a process of its own because a simulator that hangs in C code may hold the GIL, and then no Python code runs.
Python still writes each signal's number to its wakeup file, which is this script's input.
"""

import os
import select
import signal
import sys
import time

# One request can arrive twice, as when a scheduler signals every process and torchrun also forwards the signal.
REPEAT_SECONDS = 0.5
CTRL_C_REPEAT_SECONDS = 0.1
WARNED_SECONDS = 20  # SLURM sends SIGUSR1 as a warning, SIGTERM at the time limit, and SIGKILL 30 s after that
EXIT_SECONDS = 5


def next_signal(stop_signals: list[int], seconds: float | None = None) -> int | None:
    """Return the next stop signal, or None after `seconds`. Exit if the watched process has stopped listening."""
    deadline = None if seconds is None else time.monotonic() + seconds
    while select.select([0], [], [], deadline and max(deadline - time.monotonic(), 0))[0]:
        if not (received := os.read(0, 1)):
            sys.exit()
        if received[0] in stop_signals:
            return received[0]
    return None


def watch(pid: int, stop_signals: list[int]) -> None:
    """Write the second signal's number to the output, and kill the process if it does not then exit by itself."""
    first = next_signal(stop_signals)
    next_signal([], CTRL_C_REPEAT_SECONDS if first == signal.SIGINT else REPEAT_SECONDS)
    second = next_signal(stop_signals)
    if (first, second) == (signal.SIGUSR1, signal.SIGTERM):
        next_signal([], REPEAT_SECONDS)
        second = next_signal(stop_signals, WARNED_SECONDS) or second
    print(second, flush=True)
    next_signal([], EXIT_SECONDS)
    try:
        print("The run hangs, so a second signal kills it. Its last checkpoint is whole.", file=sys.stderr, flush=True)
    finally:
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__" and not os.fork():  # so that an env which ends or waits for all children does not find it
    watched, *numbers = map(int, sys.argv[1:])
    watch(watched, numbers)
