"""Writing a segment down, step by step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.arrays import Array, ArrayKind, Flat
from lit_ppo.envs.stepper import Ending, Outcome, Stepper
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.memory import memory_limit
from lit_ppo.support.trees import as_tensors, leaves
from lit_ppo.types import Segment, Step, Tensors

RESERVED = frozenset(Segment._fields + Step._fields) - {"infos"}
LONGEST_EPISODE = 100_000  # in `roll_episodes`
MEMORY_SHARE = 8  # a recording grows only while it takes less than an eighth of the memory; growing takes fourfold


class Recorded(NamedTuple):
    """[T, B] steps, on the envs' device and not yet counted. The fields that a `Segment` has mean the same."""

    step: Step
    action: Tensors
    extras: Tensors
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    infos: Tensors  # only the keys that some env gave
    given: Tensors  # for each of them, where it was given
    ended_obs: Tensors
    endings: dict[int, Ending]  # by step
    unseen_end: Tensor | None = None


class Columns:
    """[T, B, ...] arrays by name, each made when its first row is written. Other rows hold `filler`."""

    def __init__(self, arrays: ArrayKind, room: int, filler: bool = False) -> None:
        self.by_name: dict[str, Any] = {}  # all of the kind that `arrays` makes
        self._arrays, self._room, self._filler = arrays, room, filler

    def write(self, t: int, rows: Mapping[str, Array]) -> None:
        for name, row in rows.items():
            if name not in self.by_name:
                self.by_name[name] = self._arrays.rows_like(row, self._room, self._filler)
            self.by_name[name][t] = row

    def read(self, steps: int | slice) -> Tensors:
        """Return tensors that share the columns' memory."""
        return {name: self._arrays.as_tensor(column[steps]) for name, column in self.by_name.items()}

    def double(self) -> None:
        for name, column in self.by_name.items():
            blank = self._arrays.rows_like(column[0], self._room, self._filler)
            self.by_name[name] = self._arrays.library.concatenate([column, blank])
        self._room *= 2


class Recording:
    """Holds the steps of one segment. For each, call `add_step`, `add_action` and `add_outcome`."""

    def __init__(self, stepper: Stepper, room: int, device: torch.device) -> None:
        self.length = 0
        self._stepper, self._room, self._device = stepper, room, device
        self._must_move = torch.as_tensor(stepper.first).device != device
        self._obs = Columns(stepper.arrays, room)
        self._flags = Columns(stepper.arrays, room)  # of a `Step`
        self._masks = Columns(stepper.arrays, room, filler=True)
        self._actions = Columns(stepper.arrays, room)
        self._outcomes = Columns(stepper.arrays, room)
        self._infos = Columns(stepper.arrays, room)
        self._given = Columns(stepper.arrays, room)
        self._extras: list[Flat] = []
        self._endings: dict[int, Ending] = {}

    def add_step(self, playing: Array | None) -> Step:
        """Copy what the envs show now, and return it as the policy's input. Envs not `playing` are inactive."""
        stepper, t = self._stepper, self.length
        first, active = stepper.first, stepper.active
        if playing is not None:
            first, active = first & playing, active & playing
        self._obs.write(t, stepper.obs)
        self._flags.write(t, {"first": first, "active": active})
        if stepper.mask is not None:
            self._masks.write(t, {"mask": stepper.mask})
        step = self._steps(t, has_mask=stepper.mask is not None)
        return as_tensors(step, self._device) if self._must_move else step

    def add_action(self, action: Flat, extras: Flat) -> None:
        self._actions.write(self.length, action)
        self._extras.append(extras)

    def add_outcome(self, outcome: Outcome) -> None:
        t = self.length
        rows = {"reward": outcome.reward, "terminated": outcome.terminated, "truncated": outcome.truncated}
        if outcome.ending is not None:
            self._endings[t] = outcome.ending
            if len(outcome.ending.obs) < len(self._obs.by_name):
                rows["unseen_end"] = outcome.truncated & ~outcome.terminated
        self._outcomes.write(t, rows)
        self._infos.write(t, outcome.infos)
        self._given.write(t, outcome.given)
        self.length += 1

    def make_room(self, playing: Array) -> None:
        """Make room for one more step of the `playing` envs' episodes, or refuse them as endless."""
        if self.length < min(self._room, LONGEST_EPISODE):
            return
        tables = (self._obs, self._flags, self._masks, self._actions, self._outcomes, self._infos, self._given)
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
        steps = slice(self.length)
        step = self._steps(steps, has_mask=bool(self._masks.by_name))
        return Recorded(
            step=step,
            action=self._actions.read(steps),
            extras={name: _stack([extras[name] for extras in self._extras]) for name in self._extras[0]},
            infos=self._infos.read(steps),
            given=self._given.read(steps),
            ended_obs={name: self._ended_obs(name) for name in step.obs},
            endings=self._endings,
            **self._outcomes.read(steps),
        )

    def _steps(self, steps: int | slice, has_mask: bool) -> Step:
        flags = self._flags.read(steps)
        mask = self._masks.read(steps)["mask"] if has_mask else None
        return Step(self._obs.read(steps), flags["first"], flags["active"], mask)

    def _ended_obs(self, name: str) -> Tensor:
        """Return an entry of the [K, ...] final observations. Where it was not shown, the previous one stands in."""
        column, arrays = self._obs.by_name[name], self._stepper.arrays
        parts = [end.obs[name] if name in end.obs else column[t, end.rows] for t, end in self._endings.items()]
        return arrays.as_tensor(arrays.library.concatenate([column[0, :0], *parts]))


class Extras:
    """Checks what a policy returns beside its action. The first step fixes the names, dtypes and shapes."""

    def __init__(self) -> None:
        self._first: Flat | None = None
        self._forms: dict[str, tuple] = {}

    def copy(self, extras: Mapping[str, Any] | None) -> Flat:
        """Return a copy by path, since a policy may reuse its buffers."""
        flat: Flat = {
            name: part.copy() if type(part) is np.ndarray else torch.as_tensor(part).clone()
            for name, part in leaves(extras or {}).items()
        }
        forms = {name: (part.dtype, part.shape) for name, part in flat.items()}
        if self._first is None or forms != self._forms:
            self._check(flat if self._first is None else self._first, flat)
            self._first, self._forms = flat, forms
        return flat

    def _check(self, before: Flat, now: Flat) -> None:
        for name in now | before:
            if name in RESERVED:
                raise BadInput(f"The extra {name!r} clashes with a field of the segment.")
            was, has = _describe(before.get(name)), _describe(now.get(name))
            if was != has:
                raise BadInput(f"The extra {name!r} changed between steps: it was {was} and is now {has}.")


def _describe(part: Array | None) -> str:
    """Describe arrays and tensors in the same words."""
    return "absent" if part is None else f"{str(part.dtype).removeprefix('torch.')} of {list(part.shape)}"


def _stack(parts: list[Array]) -> Tensor:
    if all(type(part) is np.ndarray for part in parts):
        return torch.from_numpy(np.array(parts))
    return torch.stack([torch.as_tensor(part) for part in parts])
