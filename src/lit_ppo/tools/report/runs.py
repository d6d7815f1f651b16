"""Finding runs, and grouping those whose configs differ only in the seed."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lit_ppo.runtime.storage.run_folder import BASE_CLASSES, RunFolder
from lit_ppo.support.errors import BadInput, count
from lit_ppo.support.yaml_files import read_config

# These keys change neither what is learnt nor what a score means.
IGNORED_KEYS = re.compile(
    r"seed_everything|run_dir|ckpt_path|(wandb|checkpoint)(\..*)?|evaluation\.(every_steps|episodes|video|num_envs)"
    r"|data\.(value_batch_size|start_method|num_workers|info_keys(\..*)?)|model\.compile"
    r"|trainer\.(?!(devices|num_nodes|precision|limit_train_batches)$).*"
)

# The defaults of keys that an older run's config may lack, so that it groups with newer runs.
DEFAULTS: dict[str, Any] = {"model.network.head": "gaussian", "model.estimator": "gae", "data.rollout_source": None}
DEFAULTS |= {key: {} for key in ("model.signals", "model.schedules", "data.batch_sources")} | {"data.actor_keys": []}


@dataclass
class Run:
    path: Path
    config: dict[str, Any]  # by dotted key
    columns: dict[str, np.ndarray]  # NaN where a cell is empty
    finished_at: int | None = None  # the env steps at which it ended, even if a callback stopped it early

    @classmethod
    def read(cls, path: Path) -> "Run":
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
        rows = folder.metrics_file.rows()
        columns = {name: np.array([float(row[name] or "nan") for row in rows]) for name in (rows[0] if rows else ())}
        return cls(path, config, columns, metadata.get("finished_at"))

    @property
    def steps(self) -> int:
        return int(self.columns["env_steps"][-1]) if self.columns else 0

    @property
    def is_finished(self) -> bool:
        return self.steps >= self.config["data.total_steps"] or self.steps == self.finished_at

    @property
    def stopped_early(self) -> bool:
        """Whether a callback, such as `EarlyStopping`, finished it before `data.total_steps`."""
        return self.is_finished and self.steps < self.config["data.total_steps"]

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps at which the metric has a value, and those values."""
        if metric not in self.columns:
            return np.zeros(0), np.zeros(0)
        has_value = np.isfinite(self.columns[metric])
        return self.columns["env_steps"][has_value], self.columns[metric][has_value]


@dataclass
class Group:
    env: str
    label: str  # what sets it apart from the env's other groups. Empty if there are none
    runs: list[Run]

    @property
    def scored(self) -> list[Run]:
        """The runs to score: the finished ones, or if there are none, those that have logged something."""
        return [run for run in self.runs if run.is_finished] or [run for run in self.runs if run.steps]


def find_runs(paths: list[Path]) -> list[Run]:
    """Read the runs at or below each path."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise BadInput(f"{path} is not a folder. Give run folders, or a folder that holds them.")
        if not (folders := list(_run_folders(path, set()))):
            raise BadInput(f"There is no run in {path}. A run's folder holds config.yaml and metrics.csv.")
        found |= {folder.resolve(): folder for folder in folders}
    return [Run.read(folder) for folder in found.values()]


def group(runs: list[Run], ignored: Sequence[str] = ()) -> list[Group]:
    """Group the runs in the order in which they were given, but with each env's groups together."""
    groups = []
    _unify_init_from(runs)
    for env in dict.fromkeys(run.config["data.env"] for run in runs):
        own = [run for run in runs if run.config["data.env"] == env]
        keys = [key for key in dict.fromkeys(key for run in own for key in run.config) if _differs(key, own)]
        keys = [key for key in keys if not any(f"{key}.".startswith(f"{name}.") for name in ignored)]
        by_label: dict[str, list[Run]] = {}
        for run in own:
            label = ", ".join(f"{key}={value}" for key in keys if (value := _format_value(run.config, key)) is not None)
            by_label.setdefault(label, []).append(run)
        groups += [Group(env, label, members) for label, members in by_label.items()]
    return groups


def printable(text: str) -> str:
    """Spell out newlines and other control characters, as Python does."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _unify_init_from(runs: list[Run]) -> None:
    """Treat seeds that start from pre/1, pre/2 and so on as one experiment, which starts from pre/SEED."""
    by_pattern: dict[str, list[Run]] = {}
    for run in runs:
        if isinstance(source := run.config.get("init_from"), str):
            seed = re.escape(str(run.config.get("seed_everything")))
            pattern = re.sub(rf"(?<!\d){seed}(?!\d)", "SEED", source)
            by_pattern.setdefault(pattern, []).append(run)
    for pattern, members in by_pattern.items():
        if len({run.config["init_from"] for run in members}) > 1:
            for run in members:
                run.config["init_from"] = pattern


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


def _differs(key: str, runs: list[Run]) -> bool:
    return not IGNORED_KEYS.fullmatch(key) and len({_format_value(run.config, key) for run in runs} - {None}) > 1


def _format_value(config: dict[str, Any], key: str) -> str | None:
    """Return a value as text, or None for a key of a section that is off."""
    if key not in config:
        section = key.rpartition(".")[0]
        return "unset" if not section or config.get(section) == {} else None
    value = config[key]
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return "on" if value == {} else str(int(value) if isinstance(value, float) and value.is_integer() else value)
