"""When `last.ckpt` and `best.ckpt` are written."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.rollout.evaluation import MAX_STEPS
from lit_ppo.runtime.callbacks.evaluation import evaluation_of
from lit_ppo.runtime.lifecycle import close_epoch
from lit_ppo.runtime.storage.checkpoints import load_file, read_checkpoint, write_checkpoint
from lit_ppo.runtime.storage.damage import reading
from lit_ppo.runtime.storage.files import sync
from lit_ppo.runtime.storage.run_folder import RunFolder
from lit_ppo.support.distributed import gather
from lit_ppo.support.errors import BadInput, number
from lit_ppo.support.serialization import differs

log = logging.getLogger(__name__)


@dataclass
class CheckpointConfig:
    """When checkpoints are saved.

    Args:
        every_seconds: Save at the first epoch end this long after the last save. 0 saves every epoch. A run also saves
            when it ends, pauses or gets a signal.
    """

    every_seconds: float = 60.0

    def __post_init__(self) -> None:
        number("checkpoint.every_seconds", self.every_seconds)


class AtomicIO(TorchCheckpointIO):
    """Writes atomically. Lightning does so only if the temporary folder is on the same disk, and hides errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> Any:
        return load_file(Path(path), trust=weights_only is False)


class RunCheckpoint(Checkpoint):
    """Saves at epoch ends only, since Lightning resumes properly from nowhere else.

    As a `Checkpoint` it runs after all other callbacks, so the epoch's row is complete.
    """

    def __init__(self, config: CheckpointConfig, folder: RunFolder, run: dict[str, Any]) -> None:
        self.config, self.folder, self.run = config, folder, run
        self.best: dict[str, Any] | None = None  # the return of best.ckpt's evaluation, and any totals with a limit
        self._on_disk: set[Path] = set()  # the checkpoints that should be there

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        self._on_disk = set(filter(Path.exists, (self.folder.last, self.folder.best)))
        if trainer.is_global_zero and self.folder.best.exists():
            self.best = self._saved_best_score()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        close_epoch(trainer)
        lost = self._find_deleted() if trainer.is_global_zero else set()
        data, limits = trainer.datamodule, pl_module.signals.limits
        score = {name: pl_module.epoch_log.row.get(f"eval/{name}") for name in ("return", *limits)}
        evaluation = evaluation_of(trainer)
        if evaluation is not None and evaluation.is_provisional:
            score["is_provisional"] = True  # it ranks below any evaluation of whole episodes
        if evaluation is not None and evaluation.champion.has_changed:
            score["champion_since"] = data.history.env_steps
        is_best = score["return"] is not None
        if is_best and self.best:
            is_best = _ranking(score, limits) >= _ranking(self.best, limits)
        is_due = self.folder.last in lost or time.monotonic() - self._saved_at >= self.config.every_seconds
        is_best, is_due = gather((is_best, is_due))[0]  # rank 0's clock and disk decide for all
        if is_best:
            self.best = score
            data.saves_all = False
            self._save(trainer, self.folder.best)
            data.saves_all = True
        if is_best or is_due or trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            if trainer.is_global_zero and self.folder.metrics.exists():
                sync(self.folder.metrics)  # so that no checkpoint is ahead of its rows after a power cut
            self._save(trainer, self.folder.last)
            self._saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["run"] = self.run

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def _save(self, trainer: Trainer, path: Path) -> None:
        trainer.save_checkpoint(path, weights_only=False)
        self._on_disk.add(path)

    def _find_deleted(self) -> set[Path]:
        lost = {path for path in self._on_disk if not path.exists()}
        self._on_disk -= lost
        if self.folder.last in lost:
            log.warning(f"{self.folder.last} was deleted during the run. It is saved again now.")
        if self.folder.best in lost:
            log.warning(f"{self.folder.best} was deleted during the run. The next evaluation replaces it.")
            self.best = None
        return lost

    def _saved_best_score(self) -> dict[str, Any] | None:
        """Read the score from `best.ckpt`, which can be newer than the checkpoint that this run resumes from."""
        try:
            with reading(self.folder.best):
                best = read_checkpoint(self.folder.best)
                if "run" not in best or differs(_task(best["run"]["config"]), _task(self.run["config"])):
                    raise BadInput(f"{self.folder.best} was scored on another task.")
                return best["callbacks"][self.state_key]["best"]
        except BadInput as error:
            log.warning(f"{error} The next evaluation replaces it.")
            return None


def _ranking(score: dict[str, Any], limits: dict[str, float]) -> tuple[float, ...]:
    """Return a sort key. Policies within every cost limit rank first, by return, and the others by their excess.

    In a turn-based game the return against a random player soon saturates, so the last policy to beat the best wins.
    """
    totals = ((score.get(key) or 0.0, limit) for key, limit in limits.items())
    excess = sum(total - limit for total, limit in totals if not within_limit(total, limit))
    return "is_provisional" not in score, -excess, score.get("champion_since", 0), score["return"]


def _task(config: dict[str, Any]) -> tuple:
    """Return the settings that decide what an evaluation's return means."""
    data, evaluation = config["data"], config["evaluation"]
    max_steps = evaluation["max_steps"] or MAX_STEPS  # which was once the default
    env = [own.get(key) for own in (data, evaluation) for key in ("env", "env_kwargs", "wrappers")]
    return *env, evaluation["deterministic"], max_steps, evaluation.get("opponent", "random")
