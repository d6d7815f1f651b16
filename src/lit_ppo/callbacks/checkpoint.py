"""When `last.ckpt` and `best.ckpt` are written."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lit_ppo.callbacks import data_of
from lit_ppo.distributed import gather
from lit_ppo.errors import BadInput, number
from lit_ppo.lagrangian import keeps_limit
from lit_ppo.plain import differs
from lit_ppo.storage.checkpoints import read_checkpoint, write_checkpoint
from lit_ppo.storage.files import sync
from lit_ppo.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class CheckpointConfig:
    """Saving.

    Args:
        every_seconds: Save at the first epoch end this long after the last save. 0 saves every epoch. A run also saves
            when it ends, pauses or gets a signal.
    """

    every_seconds: float = 60.0

    def __post_init__(self) -> None:
        number("checkpoint.every_seconds", self.every_seconds)


class AtomicIO(TorchCheckpointIO):
    """Lightning's own is atomic only if the temporary folder is on the same disk, and hides a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))


class RunCheckpoint(Checkpoint):
    """Saves at epoch ends only, since Lightning resumes properly from nowhere else.

    As a `Checkpoint` it runs after the module's `on_train_epoch_end`: the epoch is known to be finite, and logged.
    """

    def __init__(self, config: CheckpointConfig, folder: RunFolder, run: dict[str, Any]) -> None:
        self.config, self.folder, self.run = config, folder, run
        self.best: dict[str, Any] | None = None  # the return and the cost of best.ckpt's evaluation

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        if trainer.is_global_zero and self.folder.best.exists():
            self.best = self._score_to_beat()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = data_of(trainer)
        score = {name: data.extra_metrics.get(f"eval/{name}") for name in ("return", "cost")}
        is_best = score["return"] is not None and (
            self.best is None or _merit(score, data.cost_limit) >= _merit(self.best, data.cost_limit)
        )
        is_due = time.monotonic() - self._saved_at >= self.config.every_seconds
        is_best, is_due = gather((is_best, is_due))[0]  # rank 0's clock and disk decide for all
        if is_best:
            self.best = score
            data.saves_replay = False
            trainer.save_checkpoint(self.folder.best, weights_only=False)
            data.saves_replay = True
        if is_best or is_due or trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            if trainer.is_global_zero:
                sync(self.folder.metrics)  # so that no checkpoint is ahead of its rows after a power cut
            trainer.save_checkpoint(self.folder.last, weights_only=False)
            self._saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["run"] = self.run

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def _score_to_beat(self) -> dict[str, Any] | None:
        """From `best.ckpt` itself, which can be newer than the checkpoint that this run resumes from."""
        try:
            best = read_checkpoint(self.folder.best)
        except BadInput as error:
            log.warning(f"{error} The next evaluation replaces it.")
            return None
        if "run" not in best or differs(_task(best["run"]["config"]), _task(self.run["config"])):
            log.warning(f"{self.folder.best} was scored on another task. The next evaluation replaces it.")
            return None
        return best["callbacks"][self.state_key]["best"]


def _merit(score: dict[str, Any], cost_limit: float | None) -> tuple[float, float]:
    """Policies that keep the limit go by their return. Below them, the others go by their cost."""
    breaks_limit = cost_limit is not None and not keeps_limit(score["cost"], cost_limit)
    return -score["cost"] if breaks_limit else 0.0, score["return"]


def _task(config: dict[str, Any]) -> tuple:
    """The settings that decide what an evaluation's return means."""
    data, evaluation = config["data"], config["evaluation"]
    return data["env"], data["env_kwargs"], data["wrappers"], evaluation["deterministic"], evaluation["max_steps"]
