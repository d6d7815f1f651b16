"""Drawing slots in proportion to their mass, in a time that hardly depends on their number."""

import math

import numpy as np

BRANCHES = 16
WIDEST_TOP = 4096  # the top level is searched whole


class SumTree:
    """Each level holds the sums and the minima of groups in the level below. Empty slots have no mass.

    The tree is wide and shallow, since a NumPy call costs more than the numbers in it. Groups are summed afresh at
    each change, so no rounding builds up, and the same masses always give the same draws.
    """

    def __init__(self, slots: int) -> None:
        depth = max(2, math.ceil(math.log(slots / WIDEST_TOP, BRANCHES)))
        sizes = [math.ceil(slots / BRANCHES**depth) * BRANCHES**level for level in range(depth, -1, -1)]
        self._sums = [np.zeros(size) for size in sizes]
        self._minima = [np.full(size, np.inf) for size in sizes]

    @property
    def masses(self) -> np.ndarray:
        return self._sums[0]

    @property
    def least(self) -> float:
        return self._minima[-1].min()

    def set(self, slots: np.ndarray, masses: np.ndarray | float) -> None:
        self._sums[0][slots] = masses
        self._minima[0][slots] = self._sums[0][slots]
        for level in range(1, len(self._sums)):
            slots = np.unique(slots // BRANCHES)
            self._sums[level][slots] = self._sums[level - 1].reshape(-1, BRANCHES)[slots].sum(1)
            self._minima[level][slots] = self._minima[level - 1].reshape(-1, BRANCHES)[slots].min(1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """With replacement. Each level has its own random number in (0, 1], so rounding never picks an empty slot."""
        top, *lower = 1 - rng.random((len(self._sums), count))
        totals = self._sums[-1].cumsum()
        slots = totals.searchsorted(top * totals[-1])
        for sums, fraction in zip(self._sums[-2::-1], lower, strict=True):
            totals = sums.reshape(-1, BRANCHES)[slots].cumsum(1)
            slots = slots * BRANCHES + (totals >= (fraction * totals[:, -1])[:, None]).argmax(1)
        return slots
