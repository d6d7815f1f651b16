"""Which colour each method has. It depends on neither the order of the runs nor their labels."""

import json
import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from lit_ppo.runs.storage.files import digest, write_atomically
from lit_ppo.tools.report.groups import Group, folders_of
from lit_ppo.tools.report.runs import natural_order

FILE = ".colors.json"  # in a sweep's folder


def choose(groups: list[Group]) -> None:
    """Give each method the colour that its sweep gave it, if that is free. The others get theirs by their settings."""
    in_order = sorted(groups, key=lambda group: natural_order(group.settings))
    colors: dict[str, int] = {}
    for group in in_order:
        if (kept := _kept(group)) is not None and kept not in colors.values():
            colors.setdefault(group.name, kept)
    for group in in_order:
        group.color = colors.setdefault(group.name, next(color for color in count() if color not in colors.values()))


def keep(groups: list[Group], folder: Path) -> None:
    colors = _read(folder) | {_key(group, folder): group.color for group in groups}
    write_atomically(folder / FILE, json.dumps(colors).encode())


def _kept(group: Group) -> int | None:
    for folder in reversed(folders_of(group)):
        if isinstance(color := _read(folder).get(_key(group, folder)), int):
            return color
    return None


def _key(group: Group, folder: Path) -> str:
    """Return a digest of the folder that holds the group's seeds, since its name may hold a secret."""
    return digest(os.fsencode(os.path.relpath(group.runs[0].path.absolute().parent, folder)))[:12]


def _read(folder: Path) -> dict[str, int]:
    with suppress(OSError, ValueError, TypeError):
        return {**json.loads((folder / FILE).read_bytes())}
    return {}
