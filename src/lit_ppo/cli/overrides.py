"""Finding the inherited keys that a subclass sets itself, by watching what its constructor passes to its parent's.

A subclass may write `env=...`, `kwargs | {...}`, `kwargs.setdefault` or anything else, so its source cannot tell.
"""

import inspect
from collections.abc import Collection
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

from pytorch_lightning import LightningDataModule, LightningModule

from lit_ppo.cli.classes import constructors
from lit_ppo.cli.stacking import is_under
from lit_ppo.runs.storage.provenance import comparable
from lit_ppo.support.trees import differs, own_copy, to_serializable


class Overrides:
    """What the subclasses do with the keys that they inherit.

    Args:
        sections: Each section's class, and the value or the default of each of its arguments.
        given: The keys that a file or an option has set.

    Attributes:
        ignored: The given keys whose values would have no effect, each with the name of the subclass.
        left_out: The keys not to pass, since the subclass has its own value for them.
        implied: What it means for a config to lack such a key.
        defaults: The subclass's own mappings and sections, into which the given entries should be merged.
    """

    def __init__(self, sections: dict[str, tuple[type, dict[str, Any]]], given: Collection[str]) -> None:
        self.ignored: dict[str, str] = {}
        self.left_out: set[str] = set()
        self.implied: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}
        self._given = given
        for section, (cls, values) in sections.items():
            self._follow(section, cls, values)

    def _follow(self, section: str, cls: type, values: dict[str, Any]) -> None:
        """Go up through the parents, and try each argument that the classes below supply when they are not given it."""
        (_, parameters), *parents = constructors(cls).items()
        arguments = {name: values[name] for name in parameters.keys() & values.keys()}
        for parent, parameters in parents:
            names = parameters.keys() & values.keys()
            needed = _needed(cls, parent, arguments, {name: parameters[name].default for name in names})
            supplied = _passed_on(cls, parent, arguments | needed)
            for name in sorted(supplied.keys() & names):
                passed = _passed_on(cls, parent, arguments | needed | {name: values[name]})
                trial = _Trial(f"{section}.{name}", values[name], supplied[name], passed.get(name, supplied[name]))
                self._note(cls, trial, is_rejected=not passed, is_needed=name in needed)
            arguments |= {name: values[name] for name in names if f"{section}.{name}" not in self.left_out}

    def _note(self, cls: type, trial: "_Trial", is_rejected: bool, is_needed: bool) -> None:
        key = trial.key
        is_given = any(is_under(given, [key]) for given in self._given)
        ignored = [key] if is_given and is_rejected else trial.ignored(self._given)
        self.ignored |= dict.fromkeys(ignored, cls.__name__)
        if is_needed:
            return
        if not is_given or (ignored and not trial.has_effect):
            self.left_out.add(key)
        if not ignored:  # a default that changes nothing may be in the config of an earlier release's run
            self.implied[key] = to_serializable(trial.supplied if is_given or trial.has_effect else trial.value)
        if is_given and trial.is_plain_default:
            self.defaults[key] = to_serializable(trial.supplied)


class _Trial(NamedTuple):
    key: str
    value: Any  # what the subclass was given
    supplied: Any  # what it passes to its parent without that
    passed: Any  # and with it

    @property
    def has_effect(self) -> bool:
        return differs(to_serializable(self.passed), to_serializable(self.supplied))

    @property
    def is_plain_default(self) -> bool:
        """Whether the value merely takes the place of a mapping or a section that a config could hold."""
        is_plain = is_dataclass(self.supplied) or not differs(to_serializable(self.supplied), self.supplied)
        is_passed_on = not differs(to_serializable(self.passed), to_serializable(self.value))
        return is_plain and is_passed_on and isinstance(to_serializable(self.supplied), dict)

    def ignored(self, given: Collection[str]) -> list[str]:
        """Return the given entries of the value that were dropped or replaced. The others may have been passed on."""
        value, supplied, passed = (comparable({self.key: to_serializable(item)}) for item in self[1:])
        unmoved = [entry for entry in value if not differs(passed.get(entry), supplied.get(entry))]
        lost = [entry for entry in unmoved if entry in supplied or not self.has_effect]
        return [entry for entry in lost if is_under(entry, given) and differs(value[entry], supplied.get(entry))]


def replaced_afterwards(built: LightningModule | LightningDataModule, arguments: dict[str, Any]) -> dict[str, float]:
    """Return the inherited numbers and switches that a subclass has changed after calling its parent's constructor."""
    _, *parents = constructors(type(built)).values()
    names = [name for name in (parents[-1] if parents else ()) if isinstance(arguments.get(name), int | float)]
    now = {name: getattr(built, name, None) for name in names}
    return {name: value for name, value in now.items() if isinstance(value, int | float) and value != arguments[name]}


class _Reached(BaseException):
    """Ends a subclass's constructor at its call of the parent's, and carries that call's arguments."""


def _needed(cls: type, parent: type, arguments: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that the class cannot be built without, since it reads `kwargs[name]`."""
    try:
        _passed_on(cls, parent, arguments)
    except KeyError as error:
        for name in {*error.args} & (defaults.keys() - arguments.keys()):
            found = {name: defaults[name]}
            return found | _needed(cls, parent, arguments | found, defaults)
    return {}


def _passed_on(cls: type, parent: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return what the parent's constructor would be called with. It is empty if the class rejects these arguments."""
    signature = inspect.signature(vars(parent)["__init__"])

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _Reached(signature.bind_partial(*args, **kwargs).arguments)

    try:
        with patch.object(parent, "__init__", stop), suppress(TypeError):  # as from a keyword that is given twice
            cls(**own_copy(arguments))
    except _Reached as reached:
        return reached.args[0]
    return {}
