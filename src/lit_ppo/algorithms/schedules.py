"""`model.schedules`: numbers of the model that change as training goes on."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lit_ppo.core.plugins import attach, build_plugin
from lit_ppo.core.protocols import Schedule
from lit_ppo.support.errors import BadInput, choice, number, suggestion

INTERVALS = ("pass", "step")


class Linear(Schedule):
    """Goes from the configured value to `end` over `data.total_steps`."""

    def __init__(self, end: float = 0.0) -> None:
        super().__init__()
        self.end = number("model.schedules: end", end, low=-math.inf)

    def forward(self, initial: float, progress: float) -> float:
        return initial * (1 - progress) + self.end * progress


class Entry:
    """Ties a schedule to the attribute that it sets. A signal with several instances gives it several owners."""

    def __init__(self, schedule: Schedule, owners: list[Any], attribute: str) -> None:
        self.schedule, self.owners, self.attribute = schedule, owners, attribute
        self.initial, self.is_logged = self.value, False

    @property
    def value(self) -> Any:
        return getattr(self.owners[0], self.attribute)

    @value.setter
    def value(self, value: Any) -> None:
        for owner in self.owners:
            setattr(owner, self.attribute, value)


class Schedules(nn.Module):
    """Writes each scheduled value to the attribute that its key names, such as `model.entropy_coef`."""

    def __init__(self, model: nn.Module, choices: Mapping[str, Any], annealed: list[str]) -> None:
        super().__init__()
        if not isinstance(choices, Mapping):
            raise BadInput(f"model.schedules must map keys to schedules, not {choices!r}.")
        self.entries = dict(_entries([model], dict.fromkeys(annealed, "linear"), ""))
        for key, entry in _entries([model], choices, ""):
            self.entries[key], entry.is_logged = entry, True
        self.instances = nn.ModuleList(attach(entry.schedule, key, model.policy) for key, entry in self.entries.items())
        self.progress = 0.0  # the share of `data.total_steps` before this epoch
        self.values: dict[str, float] = {}  # as they were last written
        observers = [
            own.schedule for own in self.entries.values() if type(own.schedule).observe is not Schedule.observe
        ]
        self.observers = {key: [own for own in observers if own.interval == key] for key in INTERVALS}

    def apply_values(self) -> None:
        for key, entry in self.entries.items():
            if entry.value != self.values.get(key):
                entry.initial = entry.value  # a callback has set it, so the schedule goes on from there
            value = float(entry.schedule(entry.initial, self.progress))
            entry.value = self.values[key] = number(f"The value of model.schedules.{key}", value, low=-math.inf)

    def observe(self, interval: str, stats: Mapping[str, float]) -> None:
        if all(map(math.isfinite, stats.values())):  # a NaN is reported by its name at the epoch's end
            for schedule in self.observers[interval]:
                schedule.observe(stats)
            self.apply_values()

    def restore(self) -> None:
        """Put the configured values back, so that another fit starts from them."""
        for entry in self.entries.values():
            entry.value = entry.initial


def _entries(owners: list[Any], choices: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Entry]]:
    """Follow dotted or nested keys down to numbers."""
    for path, given in choices.items():
        name, _, rest = str(path).partition(".")
        key, given = f"{prefix}{name}", {rest: given} if rest else given
        if given is None:
            continue
        # A part such as `model.ewma` keeps its settings in `config`, which its keys leave out.
        holders = [own.config if hasattr(getattr(own, "config", None), name) else own for own in owners]
        members = getattr(holders[0], "by_name", None) or vars(holders[0])
        is_property = isinstance(getattr(type(holders[0]), name, None), property)
        found = None if is_property else members.get(name, getattr(holders[0], name, None))
        if isinstance(found, int | float) and not isinstance(found, bool):
            given = {"class_path": "linear"} | given if isinstance(given, dict) else given
            schedule = build_plugin(f"model.schedules.{key}", given, Schedule)
            choice(f"The interval of model.schedules.{key}", schedule.interval, INTERVALS)
            yield key, Entry(schedule, holders, name)
        elif hasattr(found, "__dict__") and isinstance(given, Mapping) and name != "network":
            yield from _entries(list(found) if isinstance(found, nn.ModuleList) else [found], given, f"{key}.")
        else:
            hint = "" if name in members else suggestion(name, map(str, members))
            raise BadInput(f"model.schedules.{key}: model.{key} is not a number that can be scheduled.{hint}")
