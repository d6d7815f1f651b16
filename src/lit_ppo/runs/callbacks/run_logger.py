"""The base class of a logger that follows a run across resumes."""

import logging
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger

from lit_ppo.support.errors import BadInput, one_line

log = logging.getLogger(__name__)


class RunLogger(Logger):
    """A logger for `trainer.logger` that is given the run's folder and its rows so far. Only rank 0's is called.

    It works beside W&B, and only under `fit`. If it fails, training goes on, and a resume hands it the missing rows.
    """

    folder: Path  # the run's, from `open` on
    version = ""
    takes_only_rows = True

    def __init__(self) -> None:
        super().__init__()
        self.experiment: Any = DummyLogger().experiment  # `open` may replace it with the tracker's own client
        self._is_open = False

    def open(self, run_id: str, config: dict[str, Any], rows: list[dict[str, float]]) -> None:
        """Show just these rows, which are those before the step that training starts from. `config` has no secrets."""
        raise NotImplementedError(f"{type(self).__name__} must define open(run_id, config, rows).")

    def write(self, rows: list[dict[str, float]]) -> None:
        """Add rows. Each has its `env_steps`."""
        raise NotImplementedError(f"{type(self).__name__} must define write(rows).")

    def close(self, has_failed: bool) -> None:
        """Finish, when the run ends, pauses or fails."""

    def start(self, run_id: str, config: dict[str, Any], rows: list[dict[str, float]]) -> None:
        self._is_open = True
        self._call(self.open, run_id, config, rows)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def save_dir(self) -> str:
        """Lightning takes the first logger's for the folder of a profiler's files."""
        if not hasattr(self, "folder"):
            raise BadInput(f"{self.name} needs the fit command. With your own Trainer, use Lightning's logger.")
        return str(self.folder)

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        """Do nothing, since `open` got the whole config."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" in metrics:
            self._call(self.write, [dict(metrics)])

    def finalize(self, status: str) -> None:
        self._call(self.close, status != "success")
        self._is_open = False

    def _call(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            if self._is_open:
                method(*arguments)
        except Exception as error:  # a tracker's fault must not cost the run, whose rows are in metrics.csv
            self._is_open = False
            log.warning(
                f"{self.name} has stopped ({one_line(error)}). Run the command again to give it the missing rows."
            )
