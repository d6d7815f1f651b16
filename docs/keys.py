"""Write the table of keys in configuration.md from the docstrings, which `fit --help` prints too."""

import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path

import docstring_parser
import yaml

from lit_ppo import PPO, RolloutDataModule
from lit_ppo.cli.classes import argument_types
from lit_ppo.cli.parser import RUN_KEYS, SECTIONS
from lit_ppo.cli.spelling import dataclass_in

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- keys -->"
HEADER = "| Key | Default | Meaning |\n|---|---|---|"


def row(key: str, default: object, meaning: str) -> str:
    written = yaml.safe_dump([default], default_flow_style=True).strip()[1:-1]
    return f"| `{key}` | `{written}` | {' '.join(meaning.split())} |"


def rows_of(section: str, cls: type) -> Iterator[str]:
    """Yield a row for each argument, in the docstring's order, and for the arguments of a section within it."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}
    defaults |= vars(cls()) if is_dataclass(cls) else {}  # a signature does not show what a factory gives
    types = argument_types(cls)
    for argument in docstring_parser.parse(cls.__doc__).params:
        name = argument.arg_name
        inner = dataclass_in(types[name])
        if inner is not types[name]:
            yield row(f"{section}.{name}", defaults[name], argument.description)
        if inner:
            yield from rows_of(f"{section}.{name}", inner)


def tables() -> str:
    groups = [[row(name, key.default, key.meaning) for name, key in RUN_KEYS.items()]]
    groups += [rows_of("data", RolloutDataModule), rows_of("model", PPO)]
    groups += [[line for section, cls in SECTIONS.items() for line in rows_of(section, cls)]]
    return "\n\n".join("\n".join([HEADER, *rows]) for rows in groups)


if __name__ == "__main__":
    before, _, after = PAGE.read_text().split(MARK)
    PAGE.write_text(f"{before}{MARK}\n\n{tables()}\n\n{MARK}{after}")
