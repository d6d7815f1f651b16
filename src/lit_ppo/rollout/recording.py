"""Writing a segment down step by step, and refusing bad values before they reach an action, a statistic or a weight."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.arrays import Array, Flat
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
    endings: dict[int, Ending]  # by step


class Recording:
    """Holds the steps of one segment. For each, call `add_step`, `add_action` and `add_outcome`.

    They are copied into [T, B, ...] columns, each of which is made when its first row is written.
    """

    def __init__(self, stepper: Stepper, room: int) -> None:
        self.length = 0
        self._stepper, self._room = stepper, room
        self._arrays = stepper.arrays
        self._tables: dict[str, dict[str, Any]] = defaultdict(dict)  # columns by name, of the envs' kind of array
        self._extras: list[Flat] = []
        self._endings: dict[int, Ending] = {}

    def add_step(self, playing: Array | None = None) -> Step:
        """Copy what the envs show now, and return it as the policy's input. Envs not `playing` are inactive."""
        stepper = self._stepper
        flags = {"first": stepper.first, "active": stepper.active}
        if playing is not None:
            flags = {name: flag & playing for name, flag in flags.items()}
        self._write("obs", stepper.obs)
        self._write("flags", flags)
        if stepper.mask is not None:
            self._write("masks", {"mask": stepper.mask})
        return self._steps(self.length, has_mask=stepper.mask is not None)

    def add_action(self, action: Flat, extras: Flat) -> None:
        self._write("actions", action)
        self._extras.append(extras)

    def add_outcome(self, outcome: Outcome) -> None:
        rows = {"reward": outcome.reward, "terminated": outcome.terminated, "truncated": outcome.truncated}
        if outcome.ending is not None:
            self._endings[self.length] = outcome.ending
            if len(outcome.ending.obs) < len(self._stepper.obs):
                rows["unseen_end"] = outcome.truncated & ~outcome.terminated
        self._write("outcomes", rows)
        if outcome.infos:
            self._write("infos", outcome.infos)
            self._write("given", outcome.given)
        self.length += 1

    def make_room(self, playing: Array) -> None:
        """Make room for one more step of the `playing` envs' episodes, or refuse them as endless."""
        if self.length < min(self._room, LONGEST_EPISODE):
            return
        size = sum(part.nbytes for flat in (*self._tables.values(), *self._extras) for part in flat.values())
        if self.length >= LONGEST_EPISODE or size * MEMORY_SHARE > memory_limit()[0]:
            raise TrainingError(
                f"The episode of env {playing.tolist().index(True)} has not ended after {self.length:,} steps, the "
                "most that roll_episodes holds. Give the env a time limit."
            )
        for kind, table in self._tables.items():
            for name, column in table.items():
                blank = self._arrays.full(column.shape, kind == "masks", column.dtype)
                table[name] = self._arrays.library.concatenate([column, blank])
        self._room *= 2

    def result(self) -> Recorded:
        steps = slice(self.length)
        segment = Segment(
            step=self._steps(steps, has_mask="masks" in self._tables),
            action=self._read("actions", steps),
            infos=self._read("infos", steps),
            extras={name: _stack([extras[name] for extras in self._extras]) for name in self._extras[0]},
            ended_obs={name: self._ended_obs(name) for name in self._stepper.obs},
            start_memory=None,
            final_step=next_step(self._stepper),
            final_memory=None,
            **self._read("outcomes", steps),
        )
        return Recorded(segment, self._read("given", steps), self._endings)

    def _write(self, kind: str, rows: Mapping[str, Array]) -> None:
        table = self._tables[kind]
        for name, row in rows.items():
            if name not in table:  # where none is written, a mask allows everything, and all else is 0
                table[name] = self._arrays.full((self._room, *row.shape), kind == "masks", row.dtype)
            table[name][self.length] = row

    def _read(self, kind: str, steps: int | slice) -> Tensors:
        """Return tensors that share the columns' memory."""
        return {name: self._arrays.as_tensor(column[steps]) for name, column in self._tables[kind].items()}

    def _steps(self, steps: int | slice, has_mask: bool) -> Step:
        flags = self._read("flags", steps)
        mask = self._read("masks", steps)["mask"] if has_mask else None
        return Step(self._read("obs", steps), flags["first"], flags["active"], mask)

    def _ended_obs(self, name: str) -> Tensor:
        """Return an entry of the [K, ...] final observations. Where it was not shown, the previous one stands in."""
        column = self._tables["obs"][name]
        parts = [end.obs[name] if name in end.obs else column[t, end.rows] for t, end in self._endings.items()]
        return self._arrays.as_tensor(self._arrays.library.concatenate([column[0, :0], *parts]))


def next_step(stepper: Stepper) -> Step:
    """Return a copy of what the envs show now."""
    return Recording(stepper, room=1).add_step()


class Extras:
    """Checks what a policy returns beside its action. The first step fixes the names, dtypes and shapes."""

    def __init__(self) -> None:
        self._forms: dict[str, tuple] | None = None

    def copy(self, extras: Mapping[str, Any] | None) -> Flat:
        """Return a copy by path, since a policy may reuse its buffers."""
        flat: Flat = {
            name: part.copy() if type(part) is np.ndarray else torch.as_tensor(part).clone()
            for name, part in leaves(extras or {}).items()
        }
        forms = {name: (part.dtype, part.shape) for name, part in flat.items()}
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
    return torch.stack([torch.as_tensor(part) for part in parts])


def check_finite(field: str, arrays: Mapping[str, Array], step: int, envs: Sequence[int] | None = None) -> None:
    """Raise at the first NaN or inf. `envs` gives each row's env, if not every env has a row."""
    for name, array in arrays.items():
        if not _is_finite(array):
            index = tuple(np.argwhere(~np.isfinite(array.tolist()))[0].tolist())
            env = index[0] if envs is None else envs[index[0]]
            value = float(array[index])
            where = field if len(arrays) == 1 else f"{field} {name!r}"
            raise TrainingError(
                f"Env {env} returned {'NaN' if math.isnan(value) else value} in its {where} at step {step}."
            )


def check_rewards_finite(columns: dict[str, Tensor], first_step: int) -> None:
    """Check the reward and the info keys of [T, B] steps at once, since no action depends on them."""
    if not all(map(_is_finite, columns.values())):
        for step, rows in enumerate(zip(*columns.values(), strict=True), start=first_step):
            for name, row in zip(columns, rows, strict=True):
                check_finite(name, {"": row}, step)


def check_observation(stepper: Stepper, obs: Mapping[str, Array], step: int) -> None:
    check_finite("observation", obs, step)
    if found := stepper.observations.find_out_of_range(obs, stepper.arrays.convert):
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


def _is_finite(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size
    return bool(array.isfinite().all())
