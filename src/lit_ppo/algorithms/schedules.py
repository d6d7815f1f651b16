"""`model.schedules`: numbers of the model that change as training goes on."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.networks.policy import Policy
from lit_ppo.seams import Schedule
from lit_ppo.support.errors import BadInput, choice, number, positive, suggestion
from lit_ppo.support.plugins import build_plugin
from lit_ppo.support.user_state import change_setting

INTERVALS = ("pass", "step")
RATE = "learning_rate"


class Linear(Schedule):
    """Goes from the configured value to `end` over a `fraction` of `data.total_steps`, and then stays there."""

    def __init__(self, end: float = 0.0, fraction: float = 1.0) -> None:
        super().__init__()
        self.end = number("model.schedules: end", end, low=-math.inf)
        self.fraction = positive("model.schedules: fraction", fraction)

    def forward(self, initial: float, progress: float) -> float:
        progress = min(progress / self.fraction, 1.0)
        return initial * (1 - progress) + self.end * progress


class ScaledRate(float):
    """A learning rate after annealing, which also keeps the `base` rate that a user, scheduler or callback set.

    `group["lr"] *= 0.5` scales both, so that annealing is never applied twice.
    """

    base: float

    @classmethod
    def of(cls, value: float, base: float) -> "ScaledRate":
        rate = cls(value)
        rate.base = base
        return rate

    def __mul__(self, factor: float) -> float:
        product = float(self) * factor
        return self.of(product, self.base * factor) if type(factor) in (int, float) else product

    def __truediv__(self, divisor: float) -> float:
        quotient = float(self) / divisor
        return self.of(quotient, self.base / divisor) if type(divisor) in (int, float) else quotient

    __rmul__ = __mul__


def base_of(rate: float) -> float:
    return rate.base if isinstance(rate, ScaledRate) else float(rate)


class Entry:
    """Ties a schedule to the attribute that it sets. There are several `owners` if each team has its own copy."""

    def __init__(self, schedule: Schedule, owners: list[object], attribute: str, is_logged: bool) -> None:
        self.schedule = schedule
        self.owners = owners
        self.attribute = attribute
        self.is_logged = is_logged
        self.initial = self.value
        self._written: float | None = None
        self._was_set = False  # whether `initial` comes from a callback, rather than from the config

    @property
    def value(self) -> float:
        return getattr(self.owners[0], self.attribute)

    def show(self, value: float | Tensor) -> None:
        for owner in self.owners:
            setattr(owner, self.attribute, value)

    def apply(self, progress: float) -> float:
        """Write the schedule's value. If a callback has set the number, the schedule goes on from there."""
        if self.value != self._written:
            self.initial = base_of(self.value)
            self._was_set |= self._written is not None
        value = float(self.schedule(self.initial, progress))
        self._written = number(f"The value of model.schedules.{self.schedule.name}", value, low=-math.inf)
        self._write(ScaledRate.of(value, self.initial) if self.schedule.name == RATE else value)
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
            self.show(state["initial"])
            self._was_set = True

    def drop_unfinished(self) -> None:
        """Do nothing, since a schedule does not depend on episodes."""

    def _write(self, value: float) -> None:
        for owner in self.owners:
            change_setting(owner, self.attribute, value)


class Schedules(nn.Module):
    """Writes each scheduled value to the attribute that its key names, such as `model.entropy_coef`.

    Args:
        annealed: The keys that fall linearly to 0, unless `choices` has a schedule for them.
        aliases: Parts of the model that a key may name, although they are no attribute of that name.
    """

    def __init__(
        self,
        model: nn.Module,
        policy: Policy,
        choices: Mapping[str, Any],
        annealed: list[str],
        aliases: Mapping[str, object],
    ) -> None:
        super().__init__()
        if not isinstance(choices, Mapping):
            raise BadInput(f"model.schedules must map keys to schedules, not {choices!r}.")
        self.entries = {key: Entry(Linear(), [model], key, is_logged=False) for key in annealed}
        self.entries |= dict(_entries([model], choices, "", aliases))
        self.instances = nn.ModuleList(entry.schedule for entry in self.entries.values())
        for key, entry in self.entries.items():
            entry.schedule.attach(key, policy)
        self.progress = 0.0  # the share of `data.total_steps` before this epoch
        self.values: dict[str, float] = {}  # as they were last written
        self.observers: dict[str, list[Schedule]] = {interval: [] for interval in INTERVALS}
        for entry in self.entries.values():
            if type(entry.schedule).observe is not Schedule.observe:
                self.observers[entry.schedule.interval].append(entry.schedule)
        # A compiled loop can hold the one schedule that sets the rate at each step, if it has a pure form.
        each_step = self.observers["step"]
        self.needs_python_at_each_step = not all(map(_can_adapt_rate, each_step))
        self._adapting = [] if self.needs_python_at_each_step else each_step
        self._in_losses = [entry for key, entry in self.entries.items() if key != RATE]
        self.zero: Tensor = nn.Buffer(torch.zeros(()), persistent=False)  # on the model's device

    @property
    def adapting(self) -> Schedule | None:
        return next(iter(self._adapting), None)

    def start_epoch(self, progress: float) -> None:
        self.progress = min(progress, 1.0)  # the Trainer's `min_epochs` can outlast the run
        self.apply_values()

    def apply_values(self) -> None:
        self.values = {key: entry.apply(self.progress) for key, entry in self.entries.items()}

    def observe(self, interval: str, stats: Mapping[str, float]) -> None:
        if all(map(math.isfinite, stats.values())):  # a NaN is reported by its name at the epoch's end
            for schedule in self.observers[interval]:
                schedule.observe(stats)
            self.apply_values()

    def restore(self) -> None:
        for entry in self.entries.values():
            entry.restore()

    @contextmanager
    def as_tensors(self) -> Iterator[None]:
        """Within the block, each scheduled number is a tensor, since a graph would take a float for a constant.

        Outside it they are floats, which a callback may read, keep and set.
        """
        values = [entry.value for entry in self._in_losses]
        try:
            for entry, value in zip(self._in_losses, values, strict=True):
                entry.show(self.zero + value)
            yield
        finally:
            for entry, value in zip(self._in_losses, values, strict=True):
                entry.show(value)


def _can_adapt_rate(schedule: Schedule) -> bool:
    """A subclass that changes `observe` or `forward` has left its parent's `adapt` behind."""
    owner = next(cls for cls in type(schedule).__mro__ if vars(cls).keys() & {"adapt", "observe", "forward"})
    return schedule.name == RATE and "adapt" in vars(owner) and owner is not Schedule


def _entries(
    owners: list[object], choices: Mapping[str, Any], prefix: str, aliases: Mapping[str, object]
) -> Iterator[tuple[str, Entry]]:
    """Resolve dotted or nested keys to numeric attributes, and yield an `Entry` for each."""
    for path, given in choices.items():
        name, _, rest = str(path).partition(".")
        key = f"{prefix}{name}"
        if rest:
            given = {rest: given}
        if given is None:
            continue
        # A plug-in may keep its settings in `.config`, which the user's key does not mention.
        holders = [getattr(owner, "config", None) for owner in owners]
        holders = holders if hasattr(holders[0], name) else owners
        members = {**(getattr(holders[0], "by_name", None) or vars(holders[0])), **aliases}
        is_property = isinstance(getattr(type(holders[0]), name, None), property)
        found = None if is_property else members.get(name, getattr(holders[0], name, None))
        if isinstance(found, int | float) and not isinstance(found, bool):
            given = {"class_path": "linear"} | given if isinstance(given, dict) else given
            schedule = build_plugin(f"model.schedules.{key}", given, Schedule)
            choice(f"The interval of model.schedules.{key}", schedule.interval, INTERVALS)
            yield key, Entry(schedule, holders, name, is_logged=True)
        elif hasattr(found, "__dict__") and isinstance(given, Mapping) and name != "network":
            yield from _entries(list(found) if isinstance(found, nn.ModuleList) else [found], given, f"{key}.", {})
        else:
            hint = "" if name in members else suggestion(name, map(str, members))
            raise BadInput(f"model.schedules.{key}: model.{key} is not a number that can be scheduled.{hint}")
