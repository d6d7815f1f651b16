"""A run's folder: where things are in it, and who may write to it."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_ppo.runtime.storage.files import write_atomically
from lit_ppo.runtime.storage.metrics_file import MetricsFile
from lit_ppo.support.errors import BadInput

log = logging.getLogger(__name__)

BASE_CLASSES = {"model_class": "PPO", "datamodule_class": "RolloutDataModule"}  # by their key in run.json
IDENTITY_TYPES = dict.fromkeys(("id", "forked_from", *BASE_CLASSES), str) | {"total_steps": int, "finished_at": int}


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
        self._lock: Any = None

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
        from lit_ppo.runtime.storage.checkpoints import read_checkpoint  # only here, so that `report` needs no torch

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

    def write_identity(self, identity: dict[str, Any]) -> None:
        self.write(self.identity_file, json.dumps(identity).encode())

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
        self._lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise BadInput(f"{self.path} is in use by another process. Stop that, or use another folder.") from error
        except OSError as error:
            raise BadInput(f"run_dir {self.path} cannot be used: {error.strerror}.") from error
