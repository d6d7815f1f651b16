"""Reading `--seeds` and `--grid`, and giving each combination of values a folder."""

import math
import re
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Sequence
from itertools import chain, product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lit_ppo.runs.storage.files import digest
from lit_ppo.runs.storage.yaml_files import parse_yaml, to_inline_yaml
from lit_ppo.support.errors import BadInput, count

MAX_RUNS = 10_000
MAX_SEED = 2**32 - 1
MAX_FOLDER_NAME = 120
CONFIG = "config"  # the key whose values are config files

Variant = dict[str, str]  # the options in which some runs differ from the others, by key


def read_seeds(text: str) -> list[int]:
    """Read seeds such as `1-5` or `1,2,11-13`."""
    ranges = []
    for part in text.replace(",", " ").split() or [""]:
        if not (match := re.fullmatch(r"([0-9]{1,20})(?:-([0-9]{1,20}))?", part)):
            raise BadInput(f"--seeds takes whole numbers and ranges, such as 1-5 or 1,2,7, not {text!r}.")
        first, last = (count("--seeds", int(end), 0, MAX_SEED) for end in (match[1], match[2] or match[1]))
        if first > last:
            raise BadInput(f"--seeds {part} is an empty range. Put the lower seed first.")
        ranges.append(range(first, last + 1))
    check_size(sum(map(len, ranges)))
    check_distinct("--seeds", seeds := list(chain(*ranges)))
    return seeds


def read_grid(entries: Sequence[str], text_keys: Container[str]) -> dict[str, list[str]]:
    """Read entries such as `model.learning_rate=1e-3,3e-4`. The values are those of a YAML list."""
    grid = {}
    check_distinct("--grid", (entry.partition("=")[0] for entry in entries))
    for entry in entries:
        key, _, text = entry.partition("=")
        if not key or not (values := parse_yaml(f"[{text}]", f"--grid {key}", {""} if key in text_keys else ())):
            raise BadInput(f"--grid {entry!r} needs a key and its values, as in model.learning_rate=1e-3,3e-4.")
        grid[key] = [as_option(value, key in text_keys) for value in values]
        check_distinct(f"--grid {key}", grid[key])
    return grid


def variants_of(grid: dict[str, list[str]], seeds: int) -> list[Variant]:
    check_size(seeds * math.prod(map(len, grid.values())))
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def as_option(value: Any, is_text: bool) -> str:
    """Spell a value so that `fit` reads it back. Text is quoted only where it could be taken for something else."""
    if isinstance(value, str) and is_text:
        return value
    text = to_inline_yaml(value)
    return text if "'" in text or '"' in text else text.replace(", ", ",")  # for shorter folder names


def folder_of(variant: Variant) -> Path:
    """Return a path with a level for each key. It is the same whatever else the grid holds, so a grid can grow."""
    return Path(*(_shortened(quote(f"{key}={value}", safe="=,+")) for key, value in sorted(variant.items())))


def describe(variant: Variant) -> str:
    return ", ".join(f"{key}={value}" for key, value in variant.items())


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise BadInput(f"That would be {runs:,} runs, and the limit is {MAX_RUNS:,}.")


def check_distinct(name: str, values: Iterable[Hashable]) -> None:
    if repeated := [value for value, times in Counter(values).items() if times > 1]:
        raise BadInput(f"{name} has {repeated[0]} more than once.")


def _shortened(name: str) -> str:
    return name if len(name) <= MAX_FOLDER_NAME else f"{name[: MAX_FOLDER_NAME - 13]}-{digest(name.encode())[:12]}"
