"""Writing a segment down step by step, and refusing bad values before they reach an action, a statistic or a weight."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.arrays import Array, ArrayKind, Flat, is_finite
from lit_ppo.envs.infos import Info
from lit_ppo.envs.stepper import Ending, Outcome, Stepper
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.memory_limit import memory_limit
from lit_ppo.support.trees import leaves
from lit_ppo.types import Segment, Step, Tensors

RESERVED = frozenset(Segment._fields + Step._fields) - {"infos"}
LONGEST_EPISODE = 100_000  # in `roll_episodes`
MEMORY_SHARE = 8  # a recording grows only while it takes less than an eighth of the memory; growing takes fourfold


class Recorded(NamedTuple):
    """Steps that were just taken, before they are checked and counted."""

    segment: Segment  # on the envs' device, with no memory, and with only the info keys that some env gave
    given: Tensors  # [T, B] for each of those keys: where it was given
    last_infos: list[Info]  # of the episodes that ended, in the order of `segment.ended.nonzero()`


class Columns:
    """[T, B, ...] arrays by name, each of which is made when its first row is written.

    A row that is never written holds zeros, or ones in the columns that `ones` names.
    """

    def __init__(self, arrays: ArrayKind, room: int, ones: Collection[str] = ()) -> None:
        self.by_name: dict[str, Any] = {}  # of the envs' kind of array
        self._arrays, self._room, self._ones = arrays, room, ones

    def write(self, name: str, t: int, row: Array) -> Any:
        """Copy the row, and return its column."""
        column: Any = self.by_name.get(name)
        if column is None:
            column = self.add(name, row)
        column[t] = row
        return column

    def add(self, name: str, row: Array) -> Array:
        """Make a blank column for rows like this one."""
        column: Any = self._arrays.zeros((self._room, *row.shape), row.dtype)
        if name in self._ones:
            column[:] = 1
        self.by_name[name] = column
        return column

    def double(self) -> None:
        for name, column in self.by_name.items():
            self.by_name[name] = self._arrays.library.concatenate([column, self.add(name, column[0])])
        self._room *= 2

    def read(self, steps: int) -> Tensors:
        """Return tensors that share the columns' memory."""
        return {name: self._arrays.as_tensor(column[:steps]) for name, column in self.by_name.items()}


class Recording:
    """Holds the steps of one segment. For each, call `add_step`, `add_action` and `add_outcome`.

    At most steps no episode starts or ends. Their flags are those of a blank row, and are not written.
    """

    def __init__(self, stepper: Stepper, room: int) -> None:
        self.length = 0
        self._stepper, self._room = stepper, room
        self._arrays = arrays = stepper.arrays
        self._obs = Columns(arrays, room)
        self._flags = Columns(arrays, room, ones=("active", "mask"))
        self._actions = Columns(arrays, room)
        self._outcomes = Columns(arrays, room)
        self._infos = Columns(arrays, room)
        self._given = Columns(arrays, room)
        for name in ("first", "active"):
            self._flags.add(name, stepper.no_env)
        for name in ("terminated", "truncated"):
            self._outcomes.add(name, stepper.no_env)
        self._none_first = arrays.as_tensor(arrays.copy(stepper.no_env))
        self._all_active = arrays.as_tensor(arrays.copy(stepper.every_env))
        self._extras: list[Flat] = []
        self._endings: dict[int, Ending] = {}

    def add_step(self, playing: Array | None = None) -> Step:
        """Copy what the envs show now, and return it as the policy's input. Envs not `playing` are inactive."""
        stepper, t, as_tensor = self._stepper, self.length, self._arrays.as_tensor
        obs = {}
        for name, row in stepper.obs.items():
            obs[name] = as_tensor(self._obs.write(name, t, row)[t])

        first, active, mask = self._none_first, self._all_active, None
        if stepper.first is not stepper.no_env:
            row = stepper.first if playing is None else stepper.first & playing
            first = as_tensor(self._flags.write("first", t, row)[t])
        if playing is not None or stepper.active is not stepper.every_env:
            row = stepper.active if playing is None else stepper.active & playing
            active = as_tensor(self._flags.write("active", t, row)[t])
        if stepper.mask is not None:
            mask = as_tensor(self._flags.write("mask", t, stepper.mask)[t])
        return Step(obs, first, active, mask)

    def add_action(self, action: Flat, extras: Flat) -> None:
        for name, row in action.items():
            self._actions.write(name, self.length, row)
        self._extras.append(extras)

    def add_outcome(self, outcome: Outcome) -> None:
        t = self.length
        self._outcomes.write("reward", t, outcome.reward)
        if outcome.ending is not None:
            self._endings[t] = outcome.ending
            self._outcomes.write("terminated", t, outcome.terminated)
            self._outcomes.write("truncated", t, outcome.truncated)
            if len(outcome.ending.obs) < len(self._stepper.obs):
                self._outcomes.write("unseen_end", t, outcome.truncated & ~outcome.terminated)
        for key, row in outcome.infos.items():
            self._infos.write(key, t, row)
            self._given.write(key, t, outcome.given[key])
        self.length += 1

    def make_room(self, playing: Array) -> None:
        """Make room for one more step of the `playing` envs' episodes, or refuse them as endless."""
        if self.length < min(self._room, LONGEST_EPISODE):
            return
        tables = (self._obs, self._flags, self._actions, self._outcomes, self._infos, self._given)
        held = [table.by_name for table in tables] + self._extras
        size = sum(part.nbytes for flat in held for part in flat.values())
        if self.length >= LONGEST_EPISODE or size * MEMORY_SHARE > memory_limit()[0]:
            raise TrainingError(
                f"The episode of env {playing.tolist().index(True)} has not ended after {self.length:,} steps, the "
                "most that roll_episodes holds. Give the env a time limit."
            )
        for table in tables:
            table.double()
        self._room *= 2

    def result(self) -> Recorded:
        steps = self.length
        flags = self._flags.read(steps)
        segment = Segment(
            step=Step(self._obs.read(steps), flags["first"], flags["active"], flags.get("mask")),
            action=self._actions.read(steps),
            infos=self._infos.read(steps),
            extras={name: _stack([extras[name] for extras in self._extras]) for name in self._extras[0]},
            ended_obs={name: self._ended_obs(name) for name in self._stepper.obs},
            start_memory=None,
            final_step=next_step(self._stepper),
            final_memory=None,
            **self._outcomes.read(steps),
        )
        last_infos = [info for ending in self._endings.values() for info in ending.infos]
        return Recorded(segment, self._given.read(steps), last_infos)

    def _ended_obs(self, name: str) -> Tensor:
        """Return an entry of the [K, ...] final observations. Where it was not shown, the previous one stands in."""
        column = self._obs.by_name[name]
        parts = [end.obs[name] if name in end.obs else column[t, end.rows] for t, end in self._endings.items()]
        return self._arrays.as_tensor(self._arrays.library.concatenate([column[0, :0], *parts]))


def next_step(stepper: Stepper) -> Step:
    """Return a copy of what the envs show now."""

    def copy(row: Array) -> Tensor:
        contiguous: Any = stepper.arrays.zeros(row.shape, row.dtype)
        contiguous[:] = row
        return stepper.arrays.as_tensor(contiguous)

    obs = {name: copy(row) for name, row in stepper.obs.items()}
    return Step(obs, copy(stepper.first), copy(stepper.active), None if stepper.mask is None else copy(stepper.mask))


class Extras:
    """Checks what a policy returns beside its action. The first step fixes the names, dtypes and shapes."""

    def __init__(self) -> None:
        self._forms: dict[str, tuple] | None = None

    def copy(self, extras: Mapping[str, Any] | None) -> Flat:
        """Return a copy by path, since a policy may reuse its buffers."""
        flat: Flat = {}
        forms = {}
        for name, part in leaves(extras or {}).items():
            if type(part) is Tensor:
                part = part.clone()
            else:
                part = part.copy() if type(part) is np.ndarray else torch.as_tensor(part).clone()
            flat[name], forms[name] = part, (part.dtype, part.shape)
        if forms != self._forms:
            before = forms if self._forms is None else self._forms
            for name in forms | before:
                if name in RESERVED:
                    raise BadInput(f"The extra {name!r} clashes with a field of the segment.")
                if (was := _describe(before.get(name))) != (now := _describe(forms.get(name))):
                    raise BadInput(f"The extra {name!r} changed between steps: it was {was} and is now {now}.")
            self._forms = forms
        return flat


def _describe(form: tuple | None) -> str:
    """Describe arrays and tensors in the same words."""
    return "absent" if form is None else f"{str(form[0]).removeprefix('torch.')} of {list(form[1])}"


def _stack(parts: list[Array]) -> Tensor:
    if all(type(part) is np.ndarray for part in parts):
        return torch.from_numpy(np.array(parts))
    return torch.stack([part if isinstance(part, Tensor) else torch.as_tensor(part) for part in parts])


def check_finite(field: str, arrays: Mapping[str, Array], step: int, envs: Sequence[int] | None = None) -> None:
    """Raise at the first NaN or inf. `envs` gives each row's env, if not every env has a row."""
    for name, array in arrays.items():
        if not is_finite(array):
            index = tuple(np.argwhere(~np.isfinite(array.tolist()))[0].tolist())
            env = index[0] if envs is None else envs[index[0]]
            value = float(array[index])
            where = field if len(arrays) == 1 else f"{field} {name!r}"
            raise TrainingError(
                f"Env {env} returned {'NaN' if math.isnan(value) else value} in its {where} at step {step}."
            )


def check_rewards_finite(columns: dict[str, Tensor], first_step: int) -> None:
    """Check the reward and the info keys of [T, B] steps at once, since no action depends on them."""
    if not all(map(is_finite, columns.values())):
        for step, rows in enumerate(zip(*columns.values(), strict=True), start=first_step):
            for name, row in zip(columns, rows, strict=True):
                check_finite(name, {"": row}, step)


def check_observation(stepper: Stepper, obs: Mapping[str, Array], step: int) -> None:
    check_finite("observation", obs, step)
    if stepper.observations.ranges and (found := stepper.observations.find_out_of_range(obs, stepper.arrays.convert)):
        row, fault = found
        raise TrainingError(f"In env {row} at step {step}, the observation {fault}.")


def check_last_observations(stepper: Stepper, ending: Ending | None, terminated: Array, step: int) -> None:
    """Check the final observations. After a termination no network sees one, so it may be outside the space."""
    if ending is None:
        return
    check_finite("last observation", ending.obs, step, ending.envs)
    cut = ending.of(~terminated) if stepper.observations.ranges else None
    if cut is not None and (found := stepper.observations.find_out_of_range(cut.obs, stepper.arrays.convert)):
        row, fault = found
        raise TrainingError(f"In env {cut.envs[row]} at step {step}, the last observation {fault}.")


def check_mask(stepper: Stepper, mask: Array | None, step: int) -> None:
    if mask is not None and (found := stepper.masks.layout.find_empty_mask(mask)):
        env, part = found
        raise TrainingError(f"Env {env} gave an action mask with no legal choice for {part!r} at step {step}.")
