"""The operating system's side of signals: holding them back, and noticing a second one in a process that hangs."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

from lit_ppo.support import watchdog

Handler = Callable[[int, FrameType | None], object] | int | None


def has_posix_signals() -> bool:
    """Return False on Windows, where a signal can be neither held back nor sent to a process that should handle it."""
    return hasattr(signal, "pthread_sigmask")


def install(handlers: Mapping[signal.Signals, Handler]) -> dict[signal.Signals, Handler]:
    """Set the signals' handlers, and return the previous ones. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number, handler in handlers.items()}


def exit_with_parent() -> None:
    """End this process when its parent ends, even by `kill -9`. Call it in a thread of its own."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextmanager
def blocked(numbers: list[signal.Signals]) -> Iterator[None]:
    """Have the processes that the block starts hold these signals back, until they unblock them."""
    if not has_posix_signals():
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def on_second(numbers: list[signal.Signals], end: Callable[[int], None]) -> Iterator[None]:
    """Call `end` in a thread when a second signal comes. The process is killed if that cannot run, or returns."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    words = [sys.executable, "-I", "-S", watchdog.__file__, *map(str, [os.getpid(), *numbers])]
    with blocked(numbers):  # the watchdog never unblocks them, since a scheduler signals every process of a job
        process = subprocess.Popen(words, stdin=theirs.fileno(), stdout=subprocess.PIPE)

    def wait() -> None:
        process.wait()  # the watchdog forks, and this first process exits at once
        with process:
            if process.stdout and (second := process.stdout.readline()):
                end(int(second))

    def stop() -> None:
        if ours.fileno() != -1:
            signal.set_wakeup_fd(previous)
            ours.close()
            theirs.close()

    threading.Thread(target=wait, daemon=True).start()
    previous = signal.set_wakeup_fd(ours.fileno(), warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=stop)  # or a worker's signals would count as this process's
    try:
        yield
    finally:
        stop()
