"""What the groups are called, and which of them an option such as `--baseline NAME` means."""

import os
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from urllib.parse import unquote

from lit_ppo.support.errors import BadInput, shorten, suggestion
from lit_ppo.support.sharing import shareable
from lit_ppo.tools.report.groups import Group

NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
LONGEST_SETTINGS = 60  # characters, beyond which a legend is better off with the folders' names


def name_groups(groups: list[Group], labels: Sequence[str]) -> None:
    """Name the groups by `labels`, each as NAME=TEXT. The rest use their settings, or if those are long, a folder."""
    tasks = [list(of_task) for _, of_task in groupby(groups, lambda group: group.task)]
    if any(len(group.settings) > LONGEST_SETTINGS for group in groups):
        for of_task in tasks:
            _name_by_folder(of_task)
    texts = [_read_label(groups, label) for label in labels]  # all of them, before any changes a name
    for chosen, text in texts:
        for group in chosen:
            group.name = text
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
        lambda group: path in _folders(group),
        lambda group: any(unquote(str(folder)).endswith(ending) for folder in _folders(group)),
        lambda group: (
            _parts(name) <= _parts(group.settings).union(*(_parts(unquote(folder.name)) for folder in _folders(group)))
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


def _folders(group: Group) -> list[Path]:
    """Return the folders that hold all of the group's runs, from the top down."""
    common = Path(os.path.commonpath([os.path.abspath(run.path) for run in group.runs]))  # noqa: PTH100
    return [*reversed(common.parents), common]


def _name_by_folder(groups: list[Group]) -> None:
    """Name one task's groups by the parts of their paths in which they differ, if that tells all of them apart."""
    paths = [[unquote(folder.name) for folder in _folders(group)] for group in groups]
    shared = set(paths[0]).intersection(*paths)
    names = [", ".join(part for part in path if part not in shared) for path in paths]
    if all(names) and len(set(names)) == len(names):
        for group, name in zip(groups, names, strict=True):
            group.name = name


def _advice(groups: list[Group], name: str) -> str:
    names = list(dict.fromkeys(group.name or _folders(group)[-1].name for group in groups))
    return suggestion(name, names) or f" The groups are {'; '.join(names)}."
