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

from lit_ppo.runs.storage.migrations.changed_defaults import old_defaults_in
from lit_ppo.runs.storage.migrations.old_configs import ADDED_KEYS, format_of, is_of_a_run, migrate_config, old_defaults
from lit_ppo.runs.storage.provenance import SOURCE, Provenance, comparable, env_name
from lit_ppo.runs.storage.run_folder import BASE_CLASSES, RunFolder
from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.errors import BadInput, count

STEPS = "env_steps"
EARLIER = "earlier "  # before a key in a run's settings: what a resume changed it from
TITLES = {
    STEPS: "Env steps",
    "time/seconds": "Wall time (s)",
    "rollout/return": "Training return",
    "episode/return": "Training return",
    "episode/length": "Episode length",
    "episode/cost": "Training cost",
    "episode/success": "Training success rate",
    "eval/return": "Evaluation return",
    "eval/cost": "Evaluation cost",
    "eval/success": "Evaluation success rate",
}


@dataclass
class Run:
    path: Path
    config: dict[str, Any]  # by dotted key
    names: list[str]  # of all its columns
    columns: dict[str, np.ndarray]  # those that were read, with NaN where a cell is empty
    metadata: dict[str, Any]  # the entries of its run.json
    provenance: Provenance
    task_names: list[str]  # of its `data.tasks` and `evaluation.tasks`
    env: str  # its name, or those of its tasks' envs

    @classmethod
    def read(cls, path: Path, metrics: Sequence[str]) -> "Run":
        """Read only these columns, since all columns of many long runs would fill the memory."""
        folder = RunFolder(path)
        metadata = folder.metadata()
        config = ADDED_KEYS | {key: metadata.get(key, name) for key, name in BASE_CLASSES.items()}
        if "total_steps" in metadata:  # for a datamodule's subclass that sets these itself
            config |= {"data.env": config["datamodule_class"], "data.total_steps": metadata["total_steps"]}
        try:
            saved = comparable(migrate_config(written := read_config(folder.config)))
            config = saved | config | saved  # the file's values, in the file's order
            count("data.total_steps", config.get("data.total_steps", 0))
        except BadInput as error:
            raise BadInput(f"{folder.config} is not a run's config: {error}") from error
        config["data.env"] = str(config.get("data.env"))
        provenance = Provenance.read(metadata)
        if is_of_a_run(written):
            provenance.old_defaults |= old_defaults(version := format_of(written), written["data"])
            provenance.old_defaults |= old_defaults_in(written) if version < 3 else {}
        config |= {f"{SOURCE}.{name}": found for name, found in (provenance.source | provenance.files).items()}
        for change in provenance.changes:
            key, text = f"{EARLIER}{change['key']}", f"{change['was']} until step {change['until']}"
            config[key] = f"{config[key]} and {text}" if key in config else text
        tasks = [str(name) for section in ("data", "evaluation") for name in _tasks_in(written.get(section))]
        wanted = [STEPS, *metrics, *(f"{metric}/{task}" for metric in metrics for task in tasks)]
        env = env_name({"tasks": _tasks_in(written.get("data"))}, config["data.env"])
        return cls(path, config, *_read_columns(folder, wanted), metadata, provenance, tasks, env)

    @property
    def has_failed(self) -> bool:
        """Whether it ended with an error of its own, such as a NaN, rather than one of the machine."""
        return "failed" in self.metadata

    @property
    def steps(self) -> int:
        return int(self.columns[STEPS][-1]) if self.columns else 0

    @property
    def is_finished(self) -> bool:
        """Whether it has reached its end, which a callback may have brought forward."""
        has_ended = self.steps >= self.config["data.total_steps"] or self.steps == self.metadata.get("finished_at")
        return has_ended and not self.has_failed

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


def title_of(column: str) -> str:
    """Return a column's name in words, with any task or team after it."""
    known = next((name for name in TITLES if f"{column}/".startswith(f"{name}/")), None)
    if known is None:
        return column
    return TITLES[known] if column == known else f"{TITLES[known]}, {column.removeprefix(f'{known}/')}"


def _tasks_in(section: object) -> dict[object, object]:
    tasks = section.get("tasks") if isinstance(section, dict) else None
    return tasks if isinstance(tasks, dict) else {}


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


def _read_columns(folder: RunFolder, wanted: Sequence[str]) -> tuple[list[str], dict[str, np.ndarray]]:
    """Read the columns with NumPy, which is several times faster. `rows` handles a file that was saved again."""
    lines = io.StringIO(folder.metrics_file.text(), newline="")
    with suppress(ValueError, csv.Error):
        header, body = next(csv.reader(lines), []), list(lines)
        places = {name: header.index(name) for name in wanted if name in header}
        is_regular = {line.count(",") for line in body} == {len(header) - 1} and body[-1].endswith("\n")
        if is_regular and STEPS in places and all(name == name.strip() for name in header):
            table = np.loadtxt(
                body, delimiter=",", comments=None, usecols=[*places.values()], converters=_number, ndmin=2
            ).T
            if (table[0] % 1 == 0).all() and (np.diff(table[0]) > 0).all():
                return header, dict(zip(places, table, strict=True))
    header = list(rows[0]) if (rows := folder.rows()) else []
    return header, {name: np.array([_number(row[name]) for row in rows]) for name in wanted if name in header}


def _number(cell: str) -> float:
    return float(cell or "nan")


def _run_folders(path: Path, seen: set[Path]) -> Iterator[Path]:
    folder = RunFolder(path)
    if sum(map(Path.exists, (folder.config, folder.metrics, folder.identity_file))) >= 2:  # a run may have lost one
        yield path  # and not what is below it, such as superseded/
    elif path.resolve() not in seen:  # links can make a loop
        seen.add(path.resolve())
        for child in sorted(filter(Path.is_dir, path.iterdir()), key=lambda child: natural_order(child.name)):
            yield from _run_folders(child, seen)


def natural_order(text: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]
