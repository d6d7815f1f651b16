"""Prioritised replay (Schaul et al. 2016). It needs no Lightning."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ppo import BadInput
from lit_ppo.toolkit import check_replay_fits, count, index_tensors, leaves, map_tensors, number

MIN_PRIORITY = 1e-6

Columns = dict[str, Any]  # [N, ...] tensors, in dicts that may be nested


BRANCHES = 16
MAX_TOP_SIZE = 4096  # the top level is searched in one call


class SumTree:
    """Draws slots in proportion to their mass. Each level holds the sums of groups in the level below.

    The tree is wide and shallow, since a NumPy call's overhead costs more than the arithmetic. A changed group is
    summed again from scratch, so rounding errors do not build up, and the same masses always give the same draws.
    """

    def __init__(self, slots: int) -> None:
        depth = max(1, math.ceil(math.log(slots / MAX_TOP_SIZE, BRANCHES)))
        sizes = [math.ceil(slots / BRANCHES**depth) * BRANCHES**level for level in range(depth, -1, -1)]
        self._sums = [np.zeros(size) for size in sizes]
        self.masses = self._sums[0]
        self.minima = np.full(sizes[1], np.inf)  # of the lowest groups

    def set(self, slots: np.ndarray, masses: np.ndarray | float) -> None:
        self.masses[slots] = masses
        for level, sums in enumerate(self._sums[1:]):
            slots = slots // BRANCHES
            slots = slots[np.diff(slots, prepend=-1) != 0] if len(slots) > MAX_TOP_SIZE // 8 else slots
            groups = self._groups(level, slots)
            sums[slots] = _running_totals(groups)[:, -1]
            if level == 0:
                groups[groups == 0] = np.inf
                self.minima[slots] = groups.T.copy().min(0)  # NumPy is slow along a short last axis

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw slots with replacement."""
        # Each level has its own random number in (0, 1], so that rounding never picks an empty slot.
        top, *lower = 1 - rng.random((len(self._sums), count))
        totals = self._sums[-1].cumsum()
        slots = totals.searchsorted(top * totals[-1])
        for level, fraction in zip(reversed(range(len(lower))), lower, strict=True):
            totals = _running_totals(self._groups(level, slots))
            slots = slots * BRANCHES + (totals >= (fraction * totals[:, -1])[:, None]).argmax(1)
        return slots

    def _groups(self, level: int, which: np.ndarray) -> np.ndarray:
        return self._sums[level].reshape(-1, BRANCHES).take(which, axis=0)


def _running_totals(groups: np.ndarray) -> np.ndarray:
    return torch.from_numpy(groups).cumsum(1).numpy()  # several times faster than NumPy's


class Draw(NamedTuple):
    steps: Columns
    slots: Tensor  # for `update_priorities`
    weight: Tensor  # their importance weights, at most 1


class PrioritizedReplay:
    """Stores steps in a ring buffer in the host's memory, and overwrites the oldest first.

    A step is one row of a dict of tensors or arrays, which may be nested. The first `add` fixes their names, shapes
    and dtypes.

    Args:
        capacity: The number of steps that it can hold.
        alpha: Step i is drawn with probability P(i) proportional to priority^alpha, with replacement. 0 is uniform,
            without replacement.
        beta: Step i's importance weight is (P(i) / P_min)^-beta.
    """

    def __init__(self, capacity: int, alpha: float = 0.6, beta: float = 0.1) -> None:
        self.capacity = count("capacity", capacity)
        self.alpha = number("alpha", alpha, 0, 1)
        self.beta = number("beta", beta, 0, 1)
        check_replay_fits("capacity", self.capacity, step_bytes=0)
        self.clear()

    def __len__(self) -> int:
        return self._size

    @property
    def steps(self) -> Columns:
        """Return views of all stored steps, by slot."""
        return index_tensors(self._ring, slice(self._size))

    def clear(self) -> None:
        self._ring: Columns = {}
        self._priorities = np.zeros(self.capacity, np.float32)
        self._tree = SumTree(self.capacity)
        self._max_priority = 1.0
        self._size = self._next = 0

    def add(self, steps: Mapping[str, Any]) -> None:
        """Store [N, ...] steps with the highest priority so far, which is 1 at first."""
        columns = _as_tensors(steps)
        added = min(self._check(columns), self.capacity)
        if not added:
            return
        if not self._ring:
            check_replay_fits("capacity", self.capacity, sum(column[0].nbytes for column in leaves(columns).values()))
            self._ring = map_tensors(lambda column: column.new_empty(self.capacity, *column.shape[1:]), columns)
        ring, before_the_end = leaves(self._ring), min(added, self.capacity - self._next)
        for name, column in leaves(columns).items():
            head, tail = column[-added:].tensor_split([before_the_end])
            ring[name][self._next : self._next + len(head)], ring[name][: len(tail)] = head, tail
        self._set((self._next + np.arange(added)) % self.capacity, np.array(self._max_priority))
        self._size, self._next = min(self._size + added, self.capacity), (self._next + added) % self.capacity

    def replace(self, slots: Tensor, steps: Mapping[str, Any]) -> None:
        """Store [N, ...] steps in place of those in N `slots`, with the highest priority so far."""
        columns = _as_tensors(steps)
        if self._check(columns) != len(slots):
            raise BadInput(f"replace needs one step for each of the {len(slots)} slots.")
        if len(slots):
            self.update_priorities(slots, torch.full((len(slots),), self._max_priority))
            for name, column in leaves(columns).items():
                leaves(self._ring)[name][slots] = column

    def sample(self, batch_size: int, generator: torch.Generator | None = None) -> Draw:
        """Return copies of `batch_size` steps, or of as many as are stored. The default generator is torch's own."""
        if not self._size:
            raise BadInput("The replay is empty: add steps before sampling.")
        size = min(count("batch_size", batch_size), self._size)
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        slots = self._tree.draw(size, rng) if self.alpha else rng.choice(self._size, size, replace=False)
        weight = torch.from_numpy((self._tree.masses[slots] / self._tree.minima.min()) ** -self.beta).float()
        index = torch.from_numpy(slots)
        return Draw(_rows(self._ring, index), index, weight)

    def update_priorities(self, slots: Tensor, priorities: Tensor) -> None:
        """Set the priorities of `slots`. They are raised to at least 1e-6, so that every step can still be drawn."""
        index = torch.as_tensor(slots).numpy(force=True)
        values = torch.as_tensor(priorities).float().numpy(force=True)
        if index.ndim != 1 or index.dtype.kind not in "iu" or ((index < 0) | (index >= self._size)).any():
            raise BadInput(f"slots must be a list of whole numbers from 0 to {self._size - 1}, as `sample` gives.")
        if values.shape != index.shape or not (np.isfinite(values) & (values >= 0)).all():
            raise BadInput(f"priorities must be {len(index)} finite numbers of at least 0, one for each slot.")
        self._set(index, values.clip(min=MIN_PRIORITY))
        self._max_priority = float(values.max(initial=self._max_priority))

    def state_dict(self) -> dict[str, Any]:
        """Return plain data. As with a module's state, the tensors may share the replay's memory."""
        # Clone a partly filled buffer, since saving a view would save the empty slots too.
        steps = self._ring if self._size == self.capacity else map_tensors(torch.clone, self.steps)
        priorities = torch.tensor(self._priorities[: self._size])
        return {"steps": steps, "priorities": priorities, "highest": self._max_priority, "next": self._next}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a saved replay. If the capacity differs, keep the newest steps that fit."""
        self.clear()
        if not (size := len(state["priorities"])):
            return
        self._next = state["next"] % size if size == self.capacity else 0  # so that every step gets its old slot
        order = (torch.arange(size).roll(-state["next"]))[-self.capacity :]
        slots = (self._next + torch.arange(len(order))) % self.capacity
        self.add(_rows(state["steps"], order))
        self.update_priorities(slots, state["priorities"][order])
        self._max_priority = state["highest"]

    def _set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities[slots] = priorities
        self._tree.set(slots, self._priorities[slots].astype(np.float64) ** self.alpha)

    def _check(self, columns: Columns) -> int:
        """Refuse columns that do not match each other or the stored ones, and return their length."""
        lengths = {name: len(column) if column.dim() else None for name, column in leaves(columns).items()}
        if len(set(lengths.values())) != 1 or (length := lengths.popitem()[1]) is None:
            raise BadInput(f"Every entry must have one row for each step, but their lengths are {lengths or None}.")
        before, now = _layout(self._ring or columns), _layout(columns)
        for name in before | now:
            if before.get(name) != now.get(name):
                raise BadInput(f"The replay holds {name!r} as {before.get(name)}, but was given {now.get(name)}.")
        return length


def _rows(columns: Columns, index: Tensor) -> Columns:
    def select(column: Tensor) -> Tensor:
        # `index_select` is faster, but does not take one-dimensional tensors of uint16 or wider unsigned types.
        return column.index_select(0, index) if column.is_signed() or column.dim() > 1 else column[index]

    return map_tensors(lambda column: select(column.cpu()), columns)


def _as_tensors(steps: Mapping[str, Any]) -> Columns:
    if not isinstance(steps, Mapping):
        raise BadInput(f"The replay takes a dict of tensors, not a {type(steps).__name__}.")
    return {name: _as_column(name, value) for name, value in steps.items()}


def _as_column(name: str, value: Any) -> Columns | Tensor | None:
    if isinstance(value, Mapping):
        return _as_tensors(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if not isinstance(value, Tensor | None):
        raise BadInput(f"{name!r} must be a tensor, an array of numbers or a dict, not a {type(value).__name__}.")
    return None if value is None else value.detach().cpu()


def _layout(columns: Columns) -> dict[str, str]:
    return {name: f"{column.dtype} of {list(column.shape[1:])}" for name, column in leaves(columns).items()}
