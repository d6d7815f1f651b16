"""`model.schedules`: numbers of the model that change as training goes on."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lit_ppo.algorithms.rates import ScaledRate, base_of
from lit_ppo.seams import Schedule
from lit_ppo.support.errors import BadInput, choice, number, positive, suggestion
from lit_ppo.support.plugin_state import change_setting
from lit_ppo.support.plugins import attach, build_plugin

INTERVALS = ("pass", "step")


class Linear(Schedule):
    """Goes from the configured value to `end` over a `fraction` of `data.total_steps`, and then stays there."""

    def __init__(self, end: float = 0.0, fraction: float = 1.0) -> None:
        super().__init__()
        self.end = number("model.schedules: end", end, low=-math.inf)
        self.fraction = positive("model.schedules: fraction", fraction)

    def forward(self, initial: float, progress: float) -> float:
        progress = min(progress / self.fraction, 1.0)
        return initial * (1 - progress) + self.end * progress


class Entry:
    """Ties a schedule to the attribute that it sets. There are several `owners` if each team has its own copy."""

    def __init__(self, schedule: Schedule, owners: list[Any], attribute: str) -> None:
        self.schedule, self.owners, self.attribute = schedule, owners, attribute
        self.initial, self.is_logged = self.value, False
        self._written: float | None = None
        self._was_set = False  # whether `initial` comes from a callback, rather than from the config

    @property
    def value(self) -> Any:
        return getattr(self.owners[0], self.attribute)

    @value.setter
    def value(self, value: Any) -> None:
        for owner in self.owners:
            setattr(owner, self.attribute, value)

    def apply(self, progress: float) -> float:
        """Write the schedule's value. If a callback has set the number, the schedule goes on from there."""
        if self.value != self._written:
            self.initial, self._was_set = base_of(self.value), self._was_set or self._written is not None
        value = float(self.schedule(self.initial, progress))
        self._written = number(f"The value of model.schedules.{self.schedule.name}", value, low=-math.inf)
        self._write(ScaledRate.of(value, self.initial) if self.schedule.name == "learning_rate" else value)
        return value

    def restore(self) -> None:
        """Put the configured value back, so that another fit starts from it."""
        self._write(self.initial)
        self._written = None

    def state_dict(self) -> dict[str, float]:
        if self._written is not None and self.value != self._written:
            return {"initial": base_of(self.value)}
        return {"initial": self.initial} if self._was_set else {}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state:
            self.value, self._was_set = state["initial"], True

    def drop_unfinished(self) -> None:
        """Do nothing, since a schedule does not depend on episodes."""

    def _write(self, value: float) -> None:
        for owner in self.owners:
            change_setting(owner, self.attribute, value)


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
        self.values = {key: entry.apply(self.progress) for key, entry in self.entries.items()}

    def observe(self, interval: str, stats: Mapping[str, float]) -> None:
        if all(map(math.isfinite, stats.values())):  # a NaN is reported by its name at the epoch's end
            for schedule in self.observers[interval]:
                schedule.observe(stats)
            self.apply_values()


def _entries(owners: list[Any], choices: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Entry]]:
    """Resolve dotted or nested keys to numeric attributes, and yield an `Entry` for each."""
    for path, given in choices.items():
        name, _, rest = str(path).partition(".")
        key, given = f"{prefix}{name}", {rest: given} if rest else given
        if given is None:
            continue
        # A part such as `model.ewma` keeps its settings in `.config`, which the user's key does not mention.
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
