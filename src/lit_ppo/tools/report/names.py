"""What the groups are called, and which of them an option such as `--baseline NAME` means."""

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from urllib.parse import unquote

from lit_ppo.support.errors import BadInput, shorten, suggestion
from lit_ppo.tools.report.groups import Group

LONGEST_SETTINGS = 60  # characters, beyond which a legend is better off with the folders' names


def name_groups(groups: list[Group], labels: Sequence[str]) -> None:
    """Name the groups by `labels`, each as NAME=TEXT. Any other has its settings, or if they are long, its folder."""
    tasks = [list(own) for _, own in groupby(groups, lambda group: group.task)]
    if any(len(group.settings) > LONGEST_SETTINGS for group in groups):
        for own in tasks:
            _name_by_folder(own)
    texts = [_read_label(groups, label) for label in labels]  # all of them, before any changes a name
    for chosen, text in texts:
        for group in chosen:
            group.name = text
    for own in tasks:
        for index, group in enumerate(own):
            if twin := next((other for other in own[:index] if other.name == group.name), None):
                raise BadInput(
                    f"--label: two groups on {group.task} would both be called {group.name!r}.\n"
                    f"  One has {twin.settings}\n  The other has {group.settings}"
                )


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
    """Return the groups with that name or those settings, or else those whose runs all lie in such a folder."""
    if named := [group for group in groups if _as_number(name) in map(_as_number, (group.name, group.settings))]:
        return named
    endings = {os.path.abspath(name), f"{os.sep}{Path(name)}"}  # noqa: PTH100
    return [
        group for group in groups if name and any(unquote(str(own)).endswith((*endings,)) for own in _folders(group))
    ]


def _as_number(name: str) -> tuple[str, str | float]:
    """Let `model.learning_rate=1e-3` equal `model.learning_rate=0.001`."""
    key, _, value = name.rpartition("=")
    try:
        return key, float(value) if key and value != "nan" else value
    except ValueError:
        return key, value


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
