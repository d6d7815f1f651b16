"""Finding runs, and reading their configs and metrics."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lit_ppo.runtime.storage.metrics_file import MetricsFile
from lit_ppo.runtime.storage.run_folder import BASE_CLASSES, RunFolder
from lit_ppo.support.errors import BadInput, count
from lit_ppo.support.yaml_files import read_config

STEPS = "env_steps"

# The defaults of keys that an older run's config may lack, so that it groups with newer runs.
DEFAULTS: dict[str, Any] = {"model.network.head": "gaussian", "model.estimator": "gae", "data.rollout_source": None}
DEFAULTS |= {key: {} for key in ("model.signals", "model.schedules", "data.batch_sources")} | {"data.actor_keys": []}


@dataclass
class Run:
    path: Path
    config: dict[str, Any]  # by dotted key
    names: list[str]  # of all its columns
    columns: dict[str, np.ndarray]  # those that were read, with NaN where a cell is empty
    finished_at: int | None = None  # the env steps at which it ended, even if a callback stopped it early

    @classmethod
    def read(cls, path: Path, metrics: Sequence[str]) -> "Run":
        """Read only these columns, since all columns of many long runs would fill the memory."""
        folder = RunFolder(path)
        metadata = folder.metadata()
        config = DEFAULTS | {key: metadata.get(key, name) for key, name in BASE_CLASSES.items()}
        if "total_steps" in metadata:  # for a datamodule's subclass that sets these itself
            config |= {"data.env": config["datamodule_class"], "data.total_steps": metadata["total_steps"]}
        try:
            saved = dict(_flatten(read_config(folder.config)))
            config = saved | config | saved  # the file's values, in the file's order
            count("data.total_steps", config.get("data.total_steps", 0))
        except BadInput as error:
            raise BadInput(f"{folder.config} is not a run's config: {error}") from error
        config["data.env"] = str(config.get("data.env"))
        if isinstance(devices := config.get("trainer.devices"), list):
            config["trainer.devices"] = len(devices)  # which GPUs they are does not matter
        if config.get("trainer.precision") in (32, "32", "32-true"):
            config["trainer.precision"] = None
        names, columns = _read_columns(folder.metrics_file, [STEPS, *metrics])
        return cls(path, config, names, columns, metadata.get("finished_at"))

    @property
    def steps(self) -> int:
        return int(self.columns[STEPS][-1]) if self.columns else 0

    @property
    def is_finished(self) -> bool:
        return self.steps >= self.config["data.total_steps"] or self.steps == self.finished_at

    @property
    def stopped_early(self) -> bool:
        """Whether a callback, such as `EarlyStopping`, finished it before `data.total_steps`."""
        return self.is_finished and self.steps < self.config["data.total_steps"]

    def series(self, metric: str, x: str = STEPS) -> tuple[np.ndarray, np.ndarray]:
        """Return the column `x` where the metric has a value, and those values."""
        if not {metric, x} <= self.columns.keys():
            return np.zeros(0), np.zeros(0)
        has_value = np.isfinite(self.columns[metric]) & np.isfinite(self.columns[x])
        return self.columns[x][has_value], self.columns[metric][has_value]

    def last(self, metric: str, end: float = np.inf) -> float | None:
        """Return the metric's last value. For an unfinished run, that is the last one up to the step `end`."""
        steps, values = self.series(metric)
        values = values if self.is_finished else values[steps <= end]
        return float(values[-1]) if len(values) else None


def find_runs(paths: list[Path], metrics: Sequence[str]) -> list[Run]:
    """Read the runs at or below each path."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise BadInput(f"{path} is not a folder. Give run folders, or a folder that holds them.")
        if not (folders := list(_run_folders(path, set()))):
            raise BadInput(f"There is no run in {path}. A run's folder holds config.yaml and metrics.csv.")
        found |= {folder.resolve(): folder for folder in folders}
    return [Run.read(folder, metrics) for folder in found.values()]


def _read_columns(file: MetricsFile, wanted: Sequence[str]) -> tuple[list[str], dict[str, np.ndarray]]:
    """Read the columns with NumPy, which is several times faster. `rows` handles a ragged or a damaged file."""
    lines = io.StringIO(file.text(), newline="")
    with suppress(ValueError, csv.Error):
        header, body = next(csv.reader(lines), []), list(lines)
        places = {name: header.index(name) for name in wanted if name in header}
        if STEPS in places and {line.count(",") for line in body} == {len(header) - 1}:
            options: Any = {"delimiter": ",", "comments": None, "ndmin": 2, "unpack": True}
            table = np.loadtxt(body, usecols=[*places.values()], converters=_number, **options)
            if np.isfinite(table[0]).all():
                return header, dict(zip(places, table, strict=True))
    header = list(rows[0]) if (rows := file.rows()) else []
    return header, {name: np.array([_number(row[name]) for row in rows]) for name in wanted if name in header}


def _number(cell: str) -> float:
    return float(cell or "nan")


def _run_folders(path: Path, seen: set[Path]) -> Iterator[Path]:
    folder = RunFolder(path)
    if sum(map(Path.exists, (folder.config, folder.metrics, folder.identity_file))) >= 2:  # a run may have lost one
        yield path  # and not what is below it, such as superseded/
    elif path.resolve() not in seen:  # links can make a loop
        seen.add(path.resolve())
        for child in sorted(filter(Path.is_dir, path.iterdir()), key=_natural_order):
            yield from _run_folders(child, seen)


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value by dotted key. A section is yielded too, as {}, so that it differs from one that is null."""
    for name, value in tree.items():
        yield f"{prefix}{name}", {} if isinstance(value, dict) else value
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
