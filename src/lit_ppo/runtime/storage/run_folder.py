"""A run's folder: where things are in it, and who may write to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_ppo.runtime.storage.files import write_atomically
from lit_ppo.support.errors import BadInput

BASE_CLASSES = {"model_class": "PPO", "datamodule_class": "RolloutDataModule"}  # by their key in run.json


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.last = path / "checkpoints" / "last.ckpt"
        self.best = path / "checkpoints" / "best.ckpt"
        self.videos = path / "videos"
        self.replaceable = (self.config, self.metrics, self.last)  # what starting to train overwrites
        self.wandb_delivered = path / "wandb" / "delivered_step"  # W&B is known to have the rows up to this
        self._identity = path / "run.json"  # W&B needs the id before there is a checkpoint to hold it

    def identity(self) -> dict[str, Any]:
        """Return the `id` of the run that is here, and what it was `forked_from`. It is empty if there is no run."""
        if self._identity.is_file():
            try:
                return {**json.loads(self._identity.read_bytes())}
            except (ValueError, TypeError) as error:
                raise BadInput(f"{self._identity} is damaged. Delete it: last.ckpt also holds the run's id.") from error
        from lit_ppo.runtime.storage.checkpoints import read_checkpoint  # only here, so that `report` needs no torch

        run = read_checkpoint(self.last).get("run") if self.last.exists() else None
        return {"id": run["id"]} if run else {}

    def metadata(self) -> dict[str, Any]:
        """Return the entries of `run.json`, such as `model_class`, without opening a checkpoint."""
        return self.identity() if self._identity.is_file() else {}

    def write_identity(self, identity: dict[str, Any]) -> None:
        write_atomically(self._identity, json.dumps(identity).encode())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other processes out. The system frees the lock however this process dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise BadInput(f"{self.path} is in use by another process. Stop it, or give another --run_dir.") from error
        except OSError as error:
            raise BadInput(f"run_dir {self.path} cannot be used: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()
