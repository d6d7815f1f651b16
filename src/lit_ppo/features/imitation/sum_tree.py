"""A sum tree, which draws slots in proportion to their mass in logarithmic time."""

import math

import numpy as np
import torch

BRANCHES = 16
MAX_TOP_SIZE = 4096  # the top level is searched in one call


class SumTree:
    """Each level holds the sums of groups in the level below. Empty slots have no mass.

    The tree is wide and shallow, since a NumPy call's overhead costs more than the arithmetic. A changed group is
    summed again from scratch, so rounding errors do not build up, and the same masses always give the same draws.
    """

    def __init__(self, slots: int) -> None:
        depth = max(1, math.ceil(math.log(slots / MAX_TOP_SIZE, BRANCHES)))
        sizes = [math.ceil(slots / BRANCHES**depth) * BRANCHES**level for level in range(depth, -1, -1)]
        self._sums = [np.zeros(size) for size in sizes]
        self._minima = np.full(sizes[1], np.inf)  # of the lowest groups

    @property
    def masses(self) -> np.ndarray:
        return self._sums[0]

    @property
    def min_mass(self) -> float:
        return self._minima.min()

    def set(self, slots: np.ndarray, masses: np.ndarray | float) -> None:
        self._sums[0][slots] = masses
        for level, sums in enumerate(self._sums[1:]):
            slots = slots // BRANCHES
            slots = slots[np.diff(slots, prepend=-1) != 0] if len(slots) > MAX_TOP_SIZE // 8 else slots
            groups = self._groups(level, slots)
            sums[slots] = _running_totals(groups)[:, -1]
            if level == 0:
                groups[groups == 0] = np.inf
                self._minima[slots] = groups.T.copy().min(0)  # NumPy is slow along a short last axis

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
