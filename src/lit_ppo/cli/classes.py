"""The classes that a command trains, which may be a script's subclasses, and the keys that their constructors take."""

import inspect
import sys
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import lit_ppo
from lit_ppo.cli.spelling import Hint
from lit_ppo.support.errors import BadInput


class RunClasses(NamedTuple):
    """What was given to `main`. The defaults are imported on first use, since they load torch."""

    model_subclass: "type[lit_ppo.PPO] | None" = None
    datamodule_subclass: "type[lit_ppo.RolloutDataModule] | None" = None

    @property
    def model(self) -> "type[lit_ppo.PPO]":
        return self.model_subclass or lit_ppo.PPO

    @property
    def datamodule(self) -> "type[lit_ppo.RolloutDataModule]":
        return self.datamodule_subclass or lit_ppo.RolloutDataModule

    @property
    def by_section(self) -> dict[str, type]:
        return {"model": self.model, "data": self.datamodule}

    @property
    def names(self) -> dict[str, str]:
        """By their key in a checkpoint and in run.json."""
        return {"model_class": self.model.__name__, "datamodule_class": self.datamodule.__name__}

    @property
    def are_plain(self) -> bool:
        return self.by_section == RunClasses().by_section

    @property
    def program(self) -> list[str]:
        """What follows `python` in a command that trains these classes."""
        return ["-m", "lit_ppo"] if self.are_plain else sys.argv[:1]

    def check_trained(self, path: Path, saved: Mapping[str, Any]) -> None:
        """Refuse a run that was trained with other classes. A subclass may use the config file of a plain run."""
        for key, name in self.names.items():
            is_plain_config = path.suffix == ".yaml" and saved.get(key) == RunClasses().names[key]
            if saved.get(key) not in (None, name) and not is_plain_config:
                raise BadInput(
                    f"{path} was trained by the class {saved[key]}, not {name}. Use the script that started it, "
                    "or start a new run from its weights with --init_from."
                )


def constructors(cls: type) -> dict[type, dict[str, inspect.Parameter]]:
    """Return the class and each parent that its `**kwargs` lead to, each with the arguments that it adds."""
    found: dict[type, dict[str, inspect.Parameter]] = {}
    for owner in (owner for owner in cls.__mro__[:-1] if "__init__" in vars(owner)):
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        named = (item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD))
        found[owner] = {item.name: item for item in named if item.name not in ChainMap(*found.values())}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def argument_types(cls: type) -> dict[str, Hint]:
    """Return the type of each argument that the class takes. Without an annotation, it is that of the default."""
    types: dict[str, Hint] = {}
    for owner, parameters in constructors(cls).items():
        hints = get_type_hints(vars(owner)["__init__"])
        types |= {name: hints.get(name, type(parameter.default)) for name, parameter in parameters.items()}
    return types
