"""Grouping the runs that differ only in the seed, naming the groups, and finding one by its name."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from lit_ppo.runs.storage.migrations.old_configs import OLD_READINGS
from lit_ppo.runs.storage.provenance import IMMATERIAL
from lit_ppo.support.errors import BadInput, shorten, suggestion
from lit_ppo.support.sharing import shareable
from lit_ppo.tools.report.runs import EARLIER, Run

# These never separate groups. The other immaterial keys do if two runs on one seed differ only in them, as in a grid.
ALWAYS_IGNORED = re.compile(r"seed_everything|run_dir|ckpt_path|(wandb|checkpoint)(\..*)?|trainer\.default_root_dir")

NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
LONGEST_SETTINGS = 60  # characters, beyond which a legend is better off with the folders' names


@dataclass
class Group:
    task: str  # the env, with the values of any other keys that tell tasks apart
    settings: str  # what sets it apart from the task's other groups. Empty if there are none
    runs: list[Run]
    name: str  # what figures call it. Groups of one name are the same method on different tasks
    place: int = 0  # of its method in the legend
    color: int = 0  # its method's, as an index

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
    task_keys = [
        key for key in _keys(runs) if _is_under(key, task_keys) and any(run.config.get(key) != {} for run in runs)
    ]
    by_task = _bucketed(runs, lambda run: ", ".join(filter(None, [run.env, _settings(run, task_keys)])))
    groups = []
    for task, of_task in by_task.items():
        _unify_greedy(of_task)
        _unify_log_std(of_task)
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
    return _bucketed(runs, lambda run: _settings(run, keys))


def _bucketed(runs: list[Run], name_of: Callable[[Run], str]) -> dict[str, list[Run]]:
    buckets: dict[str, list[Run]] = {}
    for run in runs:
        buckets.setdefault(name_of(run), []).append(run)
    return buckets


def _keys(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.config))


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key.removeprefix(EARLIER)}.".startswith(f"{name}.") for name in sections)


def _settings(run: Run, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={value}" for key in keys if (value := _format_value(run.config, key)) is not None)


def _unify_init_from(runs: list[Run]) -> None:
    """Treat seeds that start from pre/1, pre/2 and so on as one experiment, which starts from pre/SEED."""

    def pattern_of(run: Run) -> str:
        seed = re.escape(str(run.config.get("seed_everything")))
        return re.sub(rf"(?<!\d){seed}(?!\d)", "SEED", run.config["init_from"])

    started = [run for run in runs if isinstance(run.config.get("init_from"), str)]
    for pattern, members in _bucketed(started, pattern_of).items():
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


def _unify_log_std(runs: list[Run]) -> None:
    """The number that `auto` stood for differs by env, and the method does not."""
    key = "model.network.log_std_init"
    of_auto = [run.config.get(key) for run in runs if run.metadata.get("is_log_std_auto")]
    for run in runs:
        if key in run.config and run.config[key] in of_auto:
            run.config[key] = "auto"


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


def name_groups(groups: list[Group], labels: Sequence[str]) -> None:
    """Name the groups by `labels`, each as NAME=TEXT. The rest use their settings, or if those are long, a folder."""
    tasks = [list(of_task) for _, of_task in groupby(groups, lambda group: group.task)]
    if any(len(group.settings) > LONGEST_SETTINGS for group in groups):
        for of_task in tasks:
            _name_by_folder(of_task)
    read = [_read_label(groups, label) for label in labels]  # all of them, before any changes a name
    for chosen, text in read:
        for group in chosen:
            group.name = text
    order = list(dict.fromkeys([*(text for _, text in read), *(group.name for group in groups)]))
    for group in groups:
        group.place = order.index(group.name)
    for of_task in tasks:
        for index, group in enumerate(of_task):
            if twin := next((other for other in of_task[:index] if other.name == group.name), None):
                raise BadInput(
                    f"--label: two groups on {group.task} would both be called {group.name!r}.\n"
                    f"  One has {twin.settings}\n  The other has {group.settings}"
                )


def make_shareable(groups: list[Group]) -> None:
    """Take secrets and paths out of what the report calls the groups and their tasks."""
    tasks = _shareable_texts([group.task for group in groups])
    names = _shareable_texts([text for group in groups for text in (group.name, group.settings)])
    for group in groups:
        group.task, group.name, group.settings = tasks[group.task], names[group.name], names[group.settings]


def _shareable_texts(texts: list[str]) -> dict[str, str]:
    """Number those that would then be equal."""
    shared = {text: shareable(text) for text in texts}
    for same in {*shared.values()}:
        if len(sources := [text for text in shared if shared[text] == same]) > 1:
            shared |= {text: f"{same} ({number})" for number, text in enumerate(sources, start=1)}
    return shared


def baseline_name(groups: list[Group], name: str) -> str:
    """Return the name of the one method that `--baseline` means."""
    if not (names := list(dict.fromkeys(group.name for group in _matching(groups, name)))):
        raise BadInput(f"--baseline: no group is called {name!r}.{_advice(groups, name)}")
    if len(names) > 1:
        raise BadInput(
            f"--baseline {name} means both {shorten(names[0], 100)!r} and {shorten(names[1], 100)!r}. "
            "Name one of them. If they are one method on different tasks, give them one --label."
        )
    return names[0]


def _read_label(groups: list[Group], label: str) -> tuple[list[Group], str]:
    """Split at the last = that follows a group's name, since both the name and the text may hold one."""
    for place in reversed([place for place, character in enumerate(label[:-1]) if character == "=" and place]):
        if chosen := _matching(groups, label[:place]):
            return chosen, label[place + 1 :]
    advice = _advice(groups, label.rpartition("=")[0])
    raise BadInput(f"--label takes NAME=TEXT, where NAME is a group's settings or folder, not {label!r}.{advice}")


def _matching(groups: list[Group], name: str) -> list[Group]:
    """Return the groups that a name means, by the most exact reading of it that fits any."""
    path = Path(os.path.abspath(name))  # noqa: PTH100
    ending = os.sep + unquote(str(Path(name)))
    readings: list[Callable[[Group], bool]] = [
        lambda group: name in (group.name, group.settings),
        lambda group: path in folders_of(group),
        lambda group: any(unquote(str(folder)).endswith(ending) for folder in folders_of(group)),
        lambda group: (
            _parts(name)
            <= _parts(group.settings).union(*(_parts(unquote(folder.name)) for folder in folders_of(group)))
        ),
    ]
    return next(filter(None, (list(filter(fits, groups)) for fits in readings)), []) if name else []


def _parts(name: str) -> set[tuple[str, str | float]]:
    """Split settings into keys and values, so that `model.learning_rate=1e-3` equals `learning_rate=0.001`."""
    parts: set[tuple[str, str | float]] = set()
    for part in re.split(r"[,/] ?(?=[\w.]+=)", name):
        key, equals, value = part.replace(" ", "").partition("=")
        parts.add((re.sub(r"^(model|data)\.", "", key + equals), float(value) if NUMBER.fullmatch(value) else value))
    return parts


def folders_of(group: Group) -> list[Path]:
    """Return the folders that hold all of the group's runs, from the top down."""
    common = Path(os.path.commonpath([os.path.abspath(run.path) for run in group.runs]))  # noqa: PTH100
    return [*reversed(common.parents), common]


def _name_by_folder(groups: list[Group]) -> None:
    """Name one task's groups by the parts of their paths in which they differ, if that tells all of them apart."""
    paths = [[unquote(folder.name) for folder in folders_of(group)] for group in groups]
    shared = set(paths[0]).intersection(*paths)
    names = [", ".join(part for part in path if part not in shared) for path in paths]
    if all(names) and len(set(names)) == len(names):
        for group, name in zip(groups, names, strict=True):
            group.name = name


def _advice(groups: list[Group], name: str) -> str:
    names = list(dict.fromkeys(group.name or folders_of(group)[-1].name for group in groups))
    return suggestion(name, names) or f" The groups are {'; '.join(names)}."
