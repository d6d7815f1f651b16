"""A group's learning curve: the interquartile mean of its runs along the x axis, with an interval."""

from typing import NamedTuple

import numpy as np

from lit_ppo.tools.report.groups import Group
from lit_ppo.tools.report.intervals import estimate, interquartile_mean
from lit_ppo.tools.report.runs import STEPS, Run

POINTS, RESAMPLES = 200, 2000


class Curve(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray  # how many have a value there

    @property
    def whole(self) -> int:
        """The number of points before any run has ended."""
        return int(np.cumprod(self.runs >= self.runs[0]).sum())


Curves = list[tuple[Group, dict[str, Curve]]]  # each group's, by metric


def curves_of(groups: list[Group], metrics: list[str], x: str = STEPS) -> Curves:
    return [(group, {name: curve for name in metrics if (curve := curve_of(group.runs, name, x))}) for group in groups]


def curve_of(runs: list[Run], metric: str, x: str = STEPS) -> Curve | None:
    """Aggregate the runs from where all have a value. Each is interpolated between its rows."""
    # Last epochs overshoot `data.total_steps` by different amounts, so the runs that reached it are given one end.
    end = min((run.steps for run in runs if x == STEPS and run.is_finished and not run.stopped_early), default=np.inf)
    logged = [(run, *series) for run in runs if len((series := run.series(metric, x))[0])]
    if not logged:
        return None
    places = [np.minimum(at, end) for _, at, _ in logged]
    ends = [at[-1] for at in places]
    grid = np.unique(np.concatenate(places))
    grid = grid[grid >= min(max(at[0] for at in places), min(ends))]
    if len(grid) > POINTS:
        grid = np.union1d(np.linspace(grid[0], grid[-1], POINTS), ends)
    table = np.empty((len(grid), len(logged)))
    for index, (run, _, values) in enumerate(logged):
        # On another axis, a finished run keeps its last value, or the slowest run would end the curve alone.
        after = values[-1] if x != STEPS and run.is_finished else np.nan
        table[:, index] = np.interp(grid, places[index], values, left=np.nan, right=after)
    points = [estimate(row[~np.isnan(row)], interquartile_mean, RESAMPLES) for row in table if not np.isnan(row).all()]
    counts = (~np.isnan(table)).sum(1)
    value, low, high = np.array(points).T
    return Curve(grid[counts > 0], value, low, high, counts[counts > 0])


def as_rows(curves: Curves, x: str) -> list[list[str | float | None]]:
    """Return the header and the rows of `curves.csv`. A single run has no interval, so those cells are empty."""
    rows: list[list[str | float | None]] = [["env", "label", "metric", x, "iqm", "low", "high", "runs"]]
    for group, by_metric in curves:
        for metric, curve in by_metric.items():
            for point in zip(*(column.tolist() for column in curve), strict=True):
                rows.append([group.task, group.name, metric, *(None if np.isnan(cell) else cell for cell in point)])
    return rows
