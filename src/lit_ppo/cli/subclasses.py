"""Constructing a subclass of `PPO` or `RolloutDataModule`, and finding the inherited keys that it sets itself."""

import logging
from collections import ChainMap
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lit_ppo.cli.classes import constructors
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runs.storage.provenance import comparable
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.trees import differs, is_under, to_serializable

log = logging.getLogger(__name__)


@dataclass
class Subclasses:
    """Gives a subclass an inherited key only if something has set it, and compares that with what its parent received.

    Attributes:
        chosen: The keys that the user has set. One that has no effect is refused.
        asked: Those, and the keys of presets and of a run's config.yaml. One that has no effect gets a notice.
        passed: The keys to pass even if they have the parent's default.
        of_base: The keys that only a config's base sets. As defaults, they give way to a subclass's own values.
        arguments: What each subclass was given, by its section. A resume gives it the same.
        implied: The values that a subclass has given to the keys that were not passed.
    """

    chosen: Collection[str]
    asked: Collection[str]
    passed: Collection[str]
    of_base: Collection[str] = ()
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    implied: dict[str, Any] = field(default_factory=dict)

    def construct(
        self, section: str, cls: type, values: dict[str, Any], written: dict[str, Any]
    ) -> PPO | RolloutDataModule:
        """Make the class from `values`. Remove what it did not use from `written`, the same values as plain data."""
        _, *parents = constructors(cls).values()
        if not parents:
            return cls(**values)
        self._prefer_own_defaults(section, cls, values, written)
        defaults = {name: parent[name].default for parent in parents for name in parent if name in values}
        wanted = to_serializable(values)
        offered = {}
        for name, default in defaults.items():
            if _has_key(self.passed, f"{section}.{name}"):
                continue
            if not differs(wanted[name], to_serializable(default)):
                del values[name]
            elif _has_key(self.of_base, f"{section}.{name}"):
                offered[name] = values.pop(name)
        try:
            built = cls(**values)
        except (TypeError, KeyError) as error:  # from a keyword that is given twice, or from `kwargs[name]`
            for name in (name for name in defaults if repr(name) in str(error)):
                twice = f"sets {section}.{name} itself, so leave that key out"
                missing = f"is given {section}.{name} only if that key is set, so it needs a default of its own"
                raise BadInput(f"{cls.__name__} {twice if name in values else missing} ({one_line(error)}).") from error
            raise
        for name, value in offered.items():
            if not differs(built.received_arguments[name], to_serializable(defaults[name])):
                with suppress(TypeError):  # the subclass passes that very default itself
                    built = cls(**values, **{name: value})
                    values[name] = value
        self.arguments[section] = {name: written[name] for name in values}

        for name in defaults:
            key = f"{section}.{name}"
            received = built.received_arguments.get(name, wanted[name])
            now = getattr(built, name, None)
            if isinstance(received, int | float) and isinstance(now, int | float) and now != received:
                log.warning(f"{cls.__name__} changes {key} from {received} to {now}.")
            if not differs(wanted[name], received):
                continue
            self._report(cls, comparable({key: wanted[name]}), comparable({key: received}))
            entries = written.pop(name)
            if name not in values:
                self.implied[key] = received
            elif used := _shared_entries(entries, received):
                written[name] = used
        return built

    def _prefer_own_defaults(self, section: str, cls: type, values: dict[str, Any], written: dict[str, Any]) -> None:
        own = [parameters for owner, parameters in constructors(cls).items() if owner not in (PPO, RolloutDataModule)]
        for name, parameter in ChainMap(*own).items():
            key = f"{section}.{name}"
            is_from_base = _has_key(self.of_base, key) and not _has_key(self.passed, key)
            if is_from_base and parameter.default is not parameter.empty:
                values[name], written[name] = parameter.default, to_serializable(parameter.default)

    def _report(self, cls: type, wanted: dict[str, Any], received: dict[str, Any]) -> None:
        for key in (key for key, value in wanted.items() if differs(value, received.get(key))):
            if is_under(key, self.chosen):
                raise BadInput(f"{cls.__name__} sets {key} itself, so that key would not be used. Leave it out.")
            if is_under(key, self.asked):
                log.warning(f"{cls.__name__} sets {key} itself, so the value in the config is not used as it is.")


def _has_key(keys: Collection[str], parent: str) -> bool:
    return any(is_under(key, [parent]) for key in keys)


def _shared_entries(one: Any, other: Any) -> dict[str, Any]:
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return {}
    return {name: value for name, value in one.items() if not differs(value, other.get(name))}
