"""When `last.ckpt` and `best.ckpt` are written."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.envs.make import ENV_KEYS
from lit_ppo.networks.policy import Rules
from lit_ppo.rollout.evaluation import Verdict, is_clearly_negative
from lit_ppo.runs.callbacks.evaluation import evaluation_of
from lit_ppo.runs.internals import data_of, model_of
from lit_ppo.runs.lifecycle import lifecycle_of
from lit_ppo.runs.storage.checkpoints import load_file, read_checkpoint, write_checkpoint
from lit_ppo.runs.storage.files import sync
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.distributed import gather, warn_once
from lit_ppo.support.errors import BadInput, number, reading
from lit_ppo.support.sharing import without_credentials
from lit_ppo.support.trees import differs

if TYPE_CHECKING:
    from lit_ppo.module import PPO

log = logging.getLogger(__name__)

# An evaluation's mean `return` and each total that has a limit. `peak` holds the episodes' returns in the highest
# evaluation so far.
Standing = dict[str, Any]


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

    def __init__(self, config: CheckpointConfig, folder: RunFolder, run: Callable[[], dict[str, Any]]) -> None:
        self.config, self.folder, self.run = config, folder, run
        self.best: Standing | None = None  # of best.ckpt
        self._on_disk: set[Path] = set()  # the checkpoints that should be there

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        self._rules = model_of(trainer).policy.rules
        self._on_disk = set(filter(Path.exists, (self.folder.last, self.folder.best)))
        if trainer.is_global_zero and self.folder.best.exists():
            try:
                self.best = self._saved_standing()
            except BadInput as error:
                log.warning(f"{error} The next evaluation replaces it.")
                self._retire_best()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lifecycle_of(trainer).close_epoch()
        lost = self._find_deleted() if trainer.is_global_zero else set()
        standing = self._new_best(trainer, model_of(trainer)) if trainer.is_global_zero else None
        is_due = self.folder.last in lost or time.monotonic() - self._saved_at >= self.config.every_seconds
        is_best, is_due = gather((standing is not None, is_due))[0]  # rank 0's clock and disk decide for all
        if is_best:
            self.best = standing
            with data_of(trainer).without_large_sources():
                self._save(trainer, self.folder.best)
        if is_best or is_due or trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            if trainer.is_global_zero and self.folder.metrics.exists():
                sync(self.folder.metrics)  # so that no checkpoint is ahead of its rows after a power cut
            self._save(trainer, self.folder.last)
            self._saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["run"] = self.run()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def _new_best(self, trainer: Trainer, model: "PPO") -> Standing | None:
        row = model.epoch_log.row
        evaluation = evaluation_of(trainer)
        if model.policy.rules != self._rules:
            self._rules = model.policy.rules
            self._retire_best()
        if model.policy.env_notes.needs_a_team and self._rules.team is None:
            warn_once(f"There is no best.ckpt. {model.policy.env_notes.needs_a_team}", topic="team")
            self._retire_best()
            return None
        if evaluation is None or row.get("eval/return") is None:
            return None
        standing: Standing = {"return": row["eval/return"], "peak": list(evaluation.returns)}
        for key in model.signals.limits:
            standing[key] = row.get(f"eval/{key}") or 0.0
            if not (self._rules.deterministic or evaluation.has_own_envs):
                # Training's episodes are of the same kind, and more, so a few lucky ones cannot pass for the limit.
                standing[key] = max(standing[key], row.get(f"episode/{key}") or 0.0)
        return challenge(standing, self.best, model.signals.limits, evaluation.verdict)

    def _retire_best(self) -> None:
        self.folder.retire([self.folder.best])
        self._on_disk.discard(self.folder.best)
        self.best = None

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

    def _saved_standing(self) -> Standing | None:
        """Read it from `best.ckpt`, which can be newer than the checkpoint that this run resumes from."""
        with reading(self.folder.best):
            best = read_checkpoint(self.folder.best)
            run = self.run()
            if "run" not in best or differs(_task(best["run"]["config"]), _task(run["config"])):
                raise BadInput(f"{self.folder.best} was scored on another task.")
            if best["run"]["id"] != run["id"] and "forked_from" not in self.folder.metadata():
                raise BadInput(f"{self.folder.best} is of another run.")
            if Rules(**best["policy"]["rules"]).but(default_horizon=self._rules.default_horizon) != self._rules:
                raise BadInput(f"{self.folder.best} was scored by other rules.")
            return best["callbacks"][self.state_key]["best"]


def challenge(
    new: Standing, best: Standing | None, limits: Mapping[str, float], verdict: Verdict | None = None
) -> Standing | None:
    """Return the standing to keep with the new policy, or None if the earlier policy stays the best.

    A policy within every limit beats one that is not. Otherwise the later policy is kept unless it is clearly worse,
    since the highest of several noisy means is mostly the luckiest. It is compared with the peak rather than with the
    last that was kept, or a slow decline would never show. A referee's `verdict` takes the place of the returns.
    """
    if best is None:
        return new
    excess = _excess(new, limits)
    best_excess = _excess(best, limits)
    if excess or best_excess:
        return new if excess <= best_excess else None
    if verdict is not None:
        return new if verdict.is_best else None
    returns = new["peak"]
    peak = best.get("peak", [best["return"]])
    # Pair the episodes, which have the same seeds, unless their number has changed.
    others = peak if len(peak) == len(returns) else [fmean(peak)] * len(returns)
    if is_clearly_negative([ours - other for ours, other in zip(returns, others, strict=True)]):
        return None
    return new | {"peak": max(returns, peak, key=fmean)}


def _excess(standing: Standing, limits: Mapping[str, float]) -> float:
    totals = ((standing.get(key) or 0.0, limit) for key, limit in limits.items())
    return sum(total - limit for total, limit in totals if not within_limit(total, limit))


def _task(config: dict[str, Any]) -> list[Any]:
    """Return the settings of the env that is evaluated on."""
    sections = (config["data"], config["evaluation"])
    return without_credentials([section.get(key) for section in sections for key in ENV_KEYS])
