"""Stopping on a signal or a time limit without losing anything."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer

from lit_ppo.envs.workers import STOP_SIGNALS
from lit_ppo.support.distributed import gather


class Shutdown(Callback):
    """A signal to any rank stops all of them at the end of the epoch. A second Ctrl-C exits at once.

    Lightning's own handlers would stop in mid-epoch, save nothing and exit 0.
    """

    def __init__(self) -> None:
        self.exit_code: int | None = None  # set on all ranks once they have agreed to stop
        self._received: int | None = None
        self._prints = True

    @property
    def pauses(self) -> bool:
        return self.exit_code is not None

    @contextmanager
    def listening(self, trainer: Trainer) -> Iterator[None]:
        """Handle the signals around `trainer.fit`, so that one during start-up leaves no rank waiting."""
        self._prints = trainer.local_rank == 0
        previous = self._install(dict.fromkeys(STOP_SIGNALS, self._handle))
        try:
            yield
        finally:
            self._install(previous)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install(dict.fromkeys(STOP_SIGNALS, self._handle))  # Lightning has installed its own by this point

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if received := next(filter(None, gather(self._received)), None):
            self.exit_code = 130 if received == signal.SIGINT else 143
            trainer.should_stop = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._received == signal.SIGINT:
            os._exit(130)  # every write is atomic, so the last checkpoint is whole
        self._received = number
        if self._prints:
            again = " Press Ctrl-C again to exit at once." if number == signal.SIGINT else ""
            message = f"\n{signal.Signals(number).name}: finishing this epoch, then saving.{again}\n"
            with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and that must not stop the save
                os.write(2, message.encode())

    @staticmethod
    def _install(handlers: dict[Any, Any]) -> dict[Any, Any]:
        if threading.current_thread() is not threading.main_thread():
            return {}
        return {number: signal.signal(number, handler) for number, handler in handlers.items()}


class TimeLimit(Timer):
    """Applies `trainer.max_time` at epoch ends, counted from this start. Lightning's timer would stop in mid-epoch,
    and at once after a resume."""

    def __init__(self, duration: Any) -> None:
        super().__init__(duration, interval="epoch")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
