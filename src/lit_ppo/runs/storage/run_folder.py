"""A run's folder: where things are in it, and who may write to it."""

import json
import logging
import math
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.runs.storage.metrics_file import MetricsFile
from lit_ppo.support.errors import BadInput

log = logging.getLogger(__name__)

BASE_CLASSES = {"model_class": "PPO", "datamodule_class": "RolloutDataModule"}  # by their key in run.json
IDENTITY_TYPES: dict[str, type] = dict.fromkeys(("id", "forked_from", "failed", "needs_a_team", *BASE_CLASSES), str)
IDENTITY_TYPES |= dict.fromkeys(("total_steps", "finished_at", "ended_at"), int)
IDENTITY_TYPES |= {"source": dict, "files": dict, "changes": list, "old_defaults": dict, "is_sampled": bool}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.last = path / "checkpoints" / "last.ckpt"
        self.best = path / "checkpoints" / "best.ckpt"
        self.videos = path / "videos"
        self.superseded = path / "superseded"
        self.replaceable = (self.config, self.metrics, self.last, self.best)  # what training overwrites
        self.wandb_delivered = path / "wandb" / "delivered_step"  # W&B is known to have the rows up to this
        self.identity_file = path / "run.json"  # W&B needs the id before there is a checkpoint to hold it
        self.metrics_file = MetricsFile(self.metrics)
        self._written: dict[Path, bytes] = {}  # by this process
        self._lock = FileLock(path / ".lock", timeout=0)

    def check_layout(self) -> None:
        """Refuse a folder in the place of a file, or the reverse, before training runs into it."""
        folders = (self.last.parent, self.videos, self.superseded)
        for path in filter(Path.exists, (*self.replaceable, *folders)):
            if path.is_dir() != (path in folders):
                raise BadInput(f"{path} should be a {'folder' if path in folders else 'file'}. Move it away.")

    def identity(self) -> dict[str, Any]:
        """Return the `id` of the run that is here, and what it was `forked_from`. It is empty if there is no run."""
        if self.identity_file.exists():
            return self.metadata()
        from lit_ppo.runs.storage.checkpoints import read_checkpoint  # only here, so that `report` needs no torch

        run = read_checkpoint(self.last).get("run") if self.last.exists() else None
        return {"id": run["id"]} if run else {}

    def metadata(self) -> dict[str, Any]:
        """Return the entries of `run.json`, such as `model_class`, without opening a checkpoint."""
        if not self.identity_file.exists():
            return {}
        damaged = BadInput(f"{self.identity_file} is damaged. Delete it: last.ckpt also holds the run's id.")
        try:
            entries = {**json.loads(self.identity_file.read_bytes())}
        except (ValueError, TypeError, RecursionError, IsADirectoryError) as error:
            raise damaged from error
        if not entries.get("id") or any(
            type(entries.get(key, cls())) is not cls for key, cls in IDENTITY_TYPES.items()
        ):
            raise damaged
        return entries

    def rows(self) -> list[dict[str, str]]:
        """Return the complete rows of metrics.csv."""
        metadata = self.metadata()
        ended_at = metadata.get("ended_at", metadata.get("finished_at")) if metadata else math.inf
        return self.metrics_file.rows(ended_at=ended_at)

    def keep(self, paths: Iterable[Path]) -> None:
        """Copy those of these files that exist to a new folder under superseded/, before they are replaced."""
        if found := [path for path in paths if path.exists()]:
            kept = self.superseded / new_name()
            for path in found:
                write_atomically(kept / path.name, path.read_bytes())
            log.info(f"What this replaces is kept in {kept}: {', '.join(path.name for path in found)}.")

    def retire(self, paths: Iterable[Path]) -> None:
        """Move these files to superseded/."""
        self.keep(paths := [*paths])
        for path in paths:
            path.unlink(missing_ok=True)

    def write_video(self, steps: int, content: bytes) -> None:
        path = self.videos / f"{steps}.mp4"
        if path.exists() and path.read_bytes() != content:
            self.keep([path])
        write_atomically(path, content)

    def write_identity(self, identity: dict[str, Any]) -> None:
        self.write(self.identity_file, json.dumps(identity, indent=1).encode())

    def write(self, path: Path, content: bytes) -> None:
        """Write a small file, which `add_row` puts back if it is deleted."""
        write_atomically(path, content)
        self._written[path] = content

    def add_row(self, row: Mapping[str, float]) -> None:
        for path in [path for path in self._written if not path.exists()]:
            if not Path(self._lock.lock_file).exists():  # the whole folder was deleted
                self._lock.release()
                self._acquire()
            log.warning(f"{path} was deleted during the run. It is written again.")
            write_atomically(path, self._written[path])
        if self.metrics_file.was_changed():
            self.keep([self.metrics])
        self.metrics_file.append(row)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other processes out. The system frees the lock however this process dies."""
        self._acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise BadInput(f"{self.path} is in use by another process. Stop that, or use another folder.") from error
        except OSError as error:
            raise BadInput(f"run_dir {self.path} cannot be used: {error.strerror}.") from error


def new_name() -> str:
    """Return the time, with a suffix that keeps apart folders which are made in the same second."""
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
