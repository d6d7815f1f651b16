"""Grouping the runs that differ only in the seed, by the record of what produced each."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lit_ppo.runs.storage.old_configs import OLD_READINGS
from lit_ppo.runs.storage.provenance import IMMATERIAL
from lit_ppo.tools.report.runs import EARLIER, Run

# These never separate groups. The other immaterial keys do if two runs on one seed differ only in them, as in a grid.
ALWAYS_IGNORED = re.compile(r"seed_everything|run_dir|ckpt_path|(wandb|checkpoint)(\..*)?|trainer\.default_root_dir")


@dataclass
class Group:
    task: str  # the env, with the values of any other keys that tell tasks apart
    settings: str  # what sets it apart from the task's other groups. Empty if there are none
    runs: list[Run]
    name: str  # what figures call it. Groups of one name are the same method on different tasks

    @property
    def scored(self) -> list[Run]:
        """The runs to score: the finished ones, or if there are none, those that have logged something."""
        return [run for run in self.runs if run.is_finished] or [run for run in self.runs if run.steps]

    @property
    def failures(self) -> int:
        return sum(run.has_failed for run in self.runs)

    @property
    def unfinished(self) -> int:
        """How many runs have neither finished nor failed."""
        return sum(not run.is_finished for run in self.runs) - self.failures

    @property
    def end(self) -> int:
        return min((run.steps for run in self.scored), default=0)

    def scores(self, metric: str) -> np.ndarray:
        return np.array([value for run in self.scored if (value := run.last(metric, self.end)) is not None])


def group(runs: list[Run], ignored: Sequence[str] = (), task_keys: Sequence[str] = ()) -> list[Group]:
    """Group the runs in the order in which they were given, but with each task's groups together."""
    _unify_init_from(runs)
    by_task: dict[str, list[Run]] = {}
    task_keys = [
        key for key in _keys(runs) if _is_under(key, task_keys) and any(run.config.get(key) != {} for run in runs)
    ]
    for run in runs:
        task = ", ".join(filter(None, [run.config["data.env"], _settings(run, task_keys)]))
        by_task.setdefault(task, []).append(run)
    groups = []
    for task, of_task in by_task.items():
        _unify_greedy(of_task)
        _unify_readings(of_task)
        known = [key for key in _keys(of_task) if not (ALWAYS_IGNORED.fullmatch(key) or _is_under(key, ignored))]
        keys = [key for key in known if not IMMATERIAL.fullmatch(key) and _differs(key, of_task)]
        twins = [same for same in _by_settings(of_task, ["seed_everything", *keys]).values() if len(same) > 1]
        keys += [key for key in known if any(_differs(key, same) for same in twins)]
        groups += [
            Group(task, settings, members, settings) for settings, members in _by_settings(of_task, keys).items()
        ]
    return groups


def _by_settings(runs: list[Run], keys: Sequence[str]) -> dict[str, list[Run]]:
    found: dict[str, list[Run]] = {}
    for run in runs:
        found.setdefault(_settings(run, keys), []).append(run)
    return found


def _keys(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.config))


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key.removeprefix(EARLIER)}.".startswith(f"{name}.") for name in sections)


def _settings(run: Run, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={value}" for key in keys if (value := _format_value(run.config, key)) is not None)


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


def _unify_greedy(runs: list[Run]) -> None:
    """Where the default is to act greedily, it does not matter whether a config says so."""
    key = "evaluation.deterministic"
    by_default = [run for run in runs if run.config.get(key, True) is None]
    if not any(run.metadata.get("is_sampled") for run in by_default):
        for run in by_default:
            run.config[key] = True


def _unify_readings(runs: list[Run]) -> None:
    """An older run's readings are today's wherever today's default is not refused, except on ManiSkill."""
    for run in runs:
        for key, value in OLD_READINGS.items():
            if run.config.get(f"data.{key}", value) is None and "mani_skill" not in run.config["data.env"]:
                run.config[f"data.{key}"] = value


def _differs(key: str, runs: list[Run]) -> bool:
    return len({_format_value(run.config, key) for run in runs} - {None}) > 1


def _format_value(config: dict[str, Any], key: str) -> str | None:
    """Return a value as text, or None for a key of a section that is off."""
    if key not in config and key.startswith(EARLIER):
        return "unchanged"
    if key not in config:
        section = key.rpartition(".")[0]
        return "unset" if not section or config.get(section) == {} else None
    value = config.get(f"{key}.class_path", config[key])
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return "on" if value == {} else str(int(value) if isinstance(value, float) and value.is_integer() else value)
