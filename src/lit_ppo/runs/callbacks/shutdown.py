"""Stopping on a signal or a time limit without losing anything."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer

from lit_ppo.envs.workers import STOP_SIGNALS
from lit_ppo.support.distributed import gather
from lit_ppo.support.stop_signals import has_posix_signals, install, on_second


class Stopped(KeyboardInterrupt):
    """A signal that came during start-up, when there is nothing to save."""

    def __init__(self, number: int) -> None:
        super().__init__(f"{signal.Signals(number).name} stopped the run before it began to train.")
        self.exit_code = exit_code_of(number)


class Shutdown(Callback):
    """A signal to any rank stops all of them at the end of the epoch. A second signal ends the run at once.

    Lightning's own handlers would stop in mid-epoch, save nothing and exit 0.
    """

    def __init__(self) -> None:
        self.exit_code = 0  # set on all ranks once they have agreed to stop
        self._received: int | None = None
        self._interrupts = True  # whether a signal raises `Stopped`
        self._prints = False

    @property
    def pauses(self) -> bool:
        return bool(self.exit_code)

    @contextmanager
    def listening(self, abort: Callable[[int], None]) -> Iterator[None]:
        """Handle the signals. Until `defer`, the first one raises `Stopped`. A second one calls `abort` in a thread."""
        with ExitStack() as stack:
            previous = install(dict.fromkeys(STOP_SIGNALS, self._handle))
            stack.callback(install, previous)
            if previous and has_posix_signals():
                stack.enter_context(on_second(STOP_SIGNALS, abort))
                with self.held():
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a rank starts with them blocked
            yield

    @contextmanager
    def held(self) -> Iterator[None]:
        """Let the block finish before a signal raises `Stopped`."""
        self._interrupts = False
        yield
        self._interrupts = True
        self._interrupt_if_signalled()

    def defer(self, prints: bool = False) -> None:
        """From now on, leave a signal for the end of the epoch."""
        self._interrupts = False
        self._prints = prints

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        install(dict.fromkeys(STOP_SIGNALS, self._handle))  # Lightning has installed its own by this point

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if received := next(filter(None, gather(self._received)), None):
            self.exit_code = exit_code_of(received)
            trainer.should_stop = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._received = self._received or number
        self._interrupt_if_signalled()
        if self._prints:
            self._prints = False
            again = "Press Ctrl-C again" if number == signal.SIGINT else "Send it again"
            message = f"\n{signal.Signals(number).name}: finishing this epoch, then saving. {again} to exit at once.\n"
            with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and that must not stop the save
                os.write(2, message.encode())

    def _interrupt_if_signalled(self) -> None:
        if self._interrupts and self._received:
            self._interrupts = False
            raise Stopped(self._received)


class TimeLimit(Timer):
    """Applies `trainer.max_time` at epoch ends, and counts from the start of this process's training.

    Lightning's timer would stop in mid-epoch, and would stop again at once after a resume.
    """

    def __init__(self, duration: str | timedelta | dict[str, int]) -> None:
        super().__init__(duration, interval="epoch")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def exit_code_of(number: int) -> int:
    return 130 if number == signal.SIGINT else 143
