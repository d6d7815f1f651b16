"""The report's figure: a row of plots for each env, and a curve for each group."""

import re
import textwrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from lit_ppo.support.errors import plural, shorten
from lit_ppo.tools.report.intervals import estimate, interquartile_mean
from lit_ppo.tools.report.runs import Group, Run, printable

POINTS, RESAMPLES = 200, 2000
# Okabe and Ito's, which are colour-blind safe.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["", "o", "s", "^", "x", "D"]  # once the colours run out
WIDTH, HEIGHT, LINE = 4.6, 3.2, 0.19  # inches, of a plot and of a line of its legend
TITLES = {"episode/return": "Training return", "eval/return": "Evaluation return", "episode/cost": "Training cost"}


class Curve(NamedTuple):
    steps: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    has_all_runs: np.ndarray  # false once any run has ended


def curve_of(runs: list[Run], metric: str) -> Curve | None:
    """Aggregate the runs from where all have a value. Each is interpolated, and never extrapolated."""
    # Last epochs overshoot `data.total_steps` by different amounts, so the runs that reached it are given one end.
    end = min((run.steps for run in runs if run.is_finished and not run.stopped_early), default=np.inf)
    series = [(np.minimum(steps, end), values) for steps, values in (run.series(metric) for run in runs) if len(steps)]
    if not series:
        return None
    grid, ends = np.unique(np.concatenate([steps for steps, _ in series])), [steps[-1] for steps, _ in series]
    grid = grid[grid >= min(max(steps[0] for steps, _ in series), min(ends))]
    if len(grid) > POINTS:
        grid = np.union1d(np.linspace(grid[0], grid[-1], POINTS), ends)
    table = np.array([np.interp(grid, *own, left=np.nan, right=np.nan) for own in series]).T
    points = [estimate(row[~np.isnan(row)], interquartile_mean, RESAMPLES) for row in table]
    value, low, high = np.array(points).T
    return Curve(grid, value, low, high, grid <= min(ends))


def draw(groups: list[Group], metrics: list[str]) -> Figure:
    by_env = {env: [group for group in groups if group.env == env] for env in dict.fromkeys(g.env for g in groups)}
    labels = {env: [_label(group, 70 * len(metrics)) for group in own] for env, own in by_env.items()}
    settings = list(dict.fromkeys(group.label for group in groups))
    heights = [HEIGHT + LINE * sum(1 + label.count("\n") for label in own) for own in labels.values()]
    figure = Figure(figsize=(WIDTH * len(metrics), sum(heights)), layout="constrained")
    rows: Any = figure.subfigures(len(by_env), 1, squeeze=False, height_ratios=heights)
    for (env, own), (row,) in zip(by_env.items(), rows, strict=True):
        # The same settings have the same colour for every env, if there are colours enough.
        order = settings if len(settings) <= len(COLORS) else [group.label for group in own]
        styles = [_style(order.index(group.label)) for group in own]
        row.suptitle(printable(shorten(env, 100)), parse_math=False)
        for metric, plot in zip(metrics, row.subplots(1, len(metrics), squeeze=False)[0], strict=True):
            _plot(plot, metric, own, styles)
        handles = [Line2D([], [], **style) for style in styles]
        legend = row.legend(handles, labels[env], loc="outside lower center", frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _plot(plot: Any, metric: str, groups: list[Group], styles: list[dict[str, Any]]) -> None:
    for group, style in zip(groups, styles, strict=True):
        if (curve := curve_of(group.runs, metric)) is None:
            continue
        solid = int(curve.has_all_runs.sum())
        plot.plot(curve.steps[:solid], curve.value[:solid], **style | ({"marker": "o"} if solid == 1 else {}))
        plot.plot(curve.steps[solid - 1 :], curve.value[solid - 1 :], linestyle="--", **style)
        plot.fill_between(curve.steps, curve.low, curve.high, color=style["color"], alpha=0.18, linewidth=0)
        limit = group.runs[0].config.get("model.lagrangian.cost_limit")
        if metric.endswith("/cost") and isinstance(limit, int | float):
            plot.axhline(limit, color=style["color"], linestyle=":", linewidth=1)
    if not plot.lines:
        plot.text(0.5, 0.5, "not logged", ha="center", color="grey", transform=plot.transAxes)
        plot.set(xticks=[], yticks=[])
    plot.set(xlabel="Env steps", xlim=(0, None))
    plot.set_ylabel(TITLES.get(metric, printable(metric)), parse_math=False)
    plot.xaxis.set_major_formatter(EngFormatter(sep=""))
    plot.spines[["top", "right"]].set_visible(False)
    plot.grid(alpha=0.25, linewidth=0.6)


def _style(index: int) -> dict[str, Any]:
    cycle, color = divmod(index, len(COLORS))
    marker = {"marker": MARKERS[cycle % len(MARKERS)], "markevery": 0.1, "markersize": 4} if cycle else {}
    return {"color": COLORS[color], "linewidth": 1.6, **marker}


def _label(group: Group, width: int) -> str:
    count = plural(len(group.runs), "run")
    if unfinished := sum(not run.is_finished for run in group.runs):
        count += f", {unfinished} unfinished"
    if len({min(run.steps, run.config["data.total_steps"]) for run in group.runs} - {0}) > 1:
        count += "; dashed where some have ended"
    label = re.sub(r"(^|, )(model|data)\.", r"\1", printable(shorten(group.label)))  # the table has the whole keys
    return textwrap.fill(f"{label} ({count})" if label else count, width)
