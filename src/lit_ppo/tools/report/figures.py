"""The report's two figures: the learning curves, and the comparison of methods."""

import io
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import cycle, product
from operator import attrgetter
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter, MaxNLocator

from lit_ppo.support.errors import plural, printable, shorten
from lit_ppo.tools.report.comparison import Comparison
from lit_ppo.tools.report.groups import Group
from lit_ppo.tools.report.intervals import Estimate, estimate, interquartile_mean
from lit_ppo.tools.report.runs import STEPS, Run, title_of

POINTS, RESAMPLES = 200, 2000  # of a curve
SCREEN_WIDTH = 4.6  # inches, of one plot

COLUMN_WIDTH = 3.25  # inches, of a column in a two-column paper
PAPER_FONT, SCREEN_FONT = 8, 10
# Okabe and Ito's, which are colour-blind safe. The markers tell the curves apart in grey too.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["o", "s", "^", "D", "v", "X", "P", "*"]
SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # labels are the user's text
    "text.usetex": False,
    "pdf.fonttype": 42,  # many conferences refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "lit_ppo",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.grid": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
}
NO_DATE: dict[str, dict[str, None] | None] = {"png": None, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
HANDLE_WIDTH = 5.0  # of a legend's line with its gaps, in font sizes

Style = dict[str, Any]  # the keyword arguments of a line


class Curve(NamedTuple):
    """A group's learning curve: the interquartile mean of its runs along the x axis, with an interval."""

    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray  # how many have a value there

    @property
    def whole(self) -> int:
        """The number of points before any run has ended."""
        return int(np.cumprod(self.runs >= self.runs[0]).sum())


class Texts(NamedTuple):
    """What the user has asked the curves to say. What is missing gets its default."""

    title: str | None = None
    xlabel: str | None = None
    ylabels: Sequence[str] = ()  # one for all metrics, or one for each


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
        # A finished run keeps its last value, since its last rollout may end no episode, and another may be slower.
        after = values[-1] if run.is_finished and (x != STEPS or not run.stopped_early) else np.nan
        table[:, index] = np.interp(grid, places[index], values, left=np.nan, right=after)
    points = [estimate(row[~np.isnan(row)], interquartile_mean, RESAMPLES) for row in table if not np.isnan(row).all()]
    counts = (~np.isnan(table)).sum(1)
    value, low, high = np.array(points).T
    return Curve(grid[counts > 0], value, low, high, counts[counts > 0])


def draw_curves(curves: Curves, metrics: list[str], x: str, texts: Texts, width: float | None) -> Figure:
    """Draw a plot for each task and metric. A method has the same style in all of them."""
    panels = list(product(dict.fromkeys(group.task for group, _ in curves), metrics))
    if width is None:
        columns = min(len(panels), 3 if len(metrics) in (1, 3) and len(panels) < 12 else 4)
    else:  # many plots are made smaller, so that they still fit on a page
        columns = max(1, min(len(panels), int(width // (2.2 if len(panels) <= 3 else 1.6))))
    width = width or SCREEN_WIDTH * columns
    rows = math.ceil(len(panels) / columns)
    plot_width = width / columns
    plot_height = min(max(0.45 * plot_width, 1.0), 2.2)
    ylabels = dict(zip(metrics, cycle(texts.ylabels or map(title_of, metrics)), strict=False))
    names = _panel_titles(panels, columns, texts)
    titles = [wrapped(name, plot_width - 2 * line_height()) for name in names]
    lines = 3.5 + max(title.count("\n") for title in titles)
    figure = Figure(figsize=(width, rows * (plot_height + lines * line_height())), layout="constrained")
    if texts.title:
        figure.suptitle(wrapped(texts.title, width - 0.1), fontsize="medium")
    by_name = styles(group for group, _ in curves)
    for index, (task, metric) in enumerate(panels):
        plot = figure.add_subplot(rows, columns, index + 1)
        _plot_curves(plot, [(group, by_metric) for group, by_metric in curves if group.task == task], metric, by_name)
        plot.set(
            xlim=(0, None),
            xlabel=wrapped(title_of(x) if texts.xlabel is None else texts.xlabel, 0.7 * plot_width),
            ylabel=wrapped(ylabels[metric], plot_height + line_height()),
        )
        is_short = wrapped(names[index], plot_width - 5 * line_height()) == names[index]
        plot.set_title(titles[index], loc="center" if is_short else "right")  # a long one reaches over the y axis
        if plot.lines:
            plot.xaxis.set_major_locator(MaxNLocator(2 if plot_width < 2 else 5, steps=[1, 2, 2.5, 5, 10]))
            plot.xaxis.set_major_formatter(EngFormatter(sep="") if x == STEPS else "{x:g}")
    figure.align_ylabels()
    add_legend(figure, [(_legend_entry(name, curves), style) for name, style in by_name.items()])
    return figure


def _panel_titles(panels: list[tuple[str, str]], columns: int, texts: Texts) -> list[str]:
    """Name each plot's task, unless a title stands for the only one, and its metric, if its y axis does not."""
    tasks, metrics = ({*parts} for parts in zip(*panels, strict=True))
    titles = []
    for index, (task, metric) in enumerate(panels):
        parts = [task] if len(tasks) > 1 or (index < columns and texts.title is None) else []
        parts += [title_of(metric)] if 0 < len(texts.ylabels) < len(metrics) else []
        titles.append(": ".join(parts))
    return titles


def draw_comparison(comparison: Comparison, groups: list[Group], width: float | None) -> Figure:
    """Draw the interquartile means, any probabilities of improvement, and the performance profiles."""
    width = width or SCREEN_WIDTH
    by_name = styles(groups)
    methods = sorted(comparison.methods, key=lambda method: list(by_name).index(method.name))
    score = ("Normalised " if comparison.bounds else "") + title_of(comparison.metric).lower()
    centres = {method.name: method.interquartile_mean for method in methods if method.interquartile_mean}
    intervals = {f"Interquartile mean of the {score.lower()}": centres}
    if comparison.baseline is not None:
        title = f"Probability of improvement over {_short_name(comparison.baseline)}"
        intervals[title] = {method.name: method.improvement for method in methods if method.improvement}
    titles = {title: wrapped(title, width - 0.1) for title in intervals}
    labels = {method.name: wrapped(_short_name(method.name), 0.45 * width) for method in methods}
    row = line_height() * (1.2 + 0.8 * max(label.count("\n") for label in labels.values()))
    heights = [row * len(rows) + line_height() * (3.2 + titles[title].count("\n")) for title, rows in intervals.items()]
    heights.append(min(0.5 * width, 2.2) + 3 * line_height())
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    for part, (title, estimates) in zip(parts, intervals.items(), strict=False):
        part.suptitle(titles[title], fontsize="medium")
        _plot_intervals(plot := part.subplots(), estimates, labels, by_name)
    if comparison.baseline is not None:
        plot.axvline(0.5, color="grey", linestyle=":", linewidth=1)
        plot.set(xlim=(-0.04, 1.04), xticks=[0, 0.5, 1])

    parts[-1].suptitle("Performance profiles", fontsize="medium")
    plot = parts[-1].subplots()
    for method in methods:
        plot.plot(comparison.thresholds, method.profile[0], **by_name[method.name])
        plot.fill_between(
            comparison.thresholds, *method.profile[1:], color=by_name[method.name]["color"], alpha=0.18, lw=0
        )
    plot.set(xlabel=wrapped(score[0].upper() + score[1:], 0.75 * width), ylabel="Share of runs above")
    plot.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    return figure


def _plot_curves(plot: Axes, curves: Curves, metric: str, by_name: dict[str, Style]) -> None:
    for group, by_metric in curves:
        if (curve := by_metric.get(metric)) is None:
            continue
        style, solid = by_name[group.name], curve.whole
        plot.plot(curve.x[:solid], curve.value[:solid], **(style | {"markevery": None} if solid == 1 else style))
        if solid < len(curve.x):
            plot.plot(curve.x[solid - 1 :], curve.value[solid - 1 :], linestyle="--", **style)[0].set_marker("")
        plot.fill_between(curve.x, curve.low, curve.high, color=style["color"], alpha=0.18, linewidth=0)
        limit = group.runs[0].config.get("model.lagrangian.cost_limit")
        if metric.endswith("/cost") and isinstance(limit, int | float):
            plot.axhline(limit, color=style["color"], linestyle=":", linewidth=1)
    if not plot.lines:
        plot.text(0.5, 0.5, "not logged", ha="center", color="grey", transform=plot.transAxes)
        plot.set(xticks=[], yticks=[])


def _plot_intervals(
    plot: Axes, estimates: dict[str, Estimate], labels: dict[str, str], by_name: dict[str, Style]
) -> None:
    for place, (name, (value, low, high)) in enumerate(estimates.items()):
        color = by_name[name]["color"]
        plot.plot([low, high], [place, place], color=color, alpha=0.45, lw=0.8 * font_size(), solid_capstyle="butt")
        plot.plot(value, place, color=color, marker=by_name[name]["marker"], markersize=0.6 * font_size())
    plot.set_yticks(range(len(estimates)), [labels[name] for name in estimates])
    plot.set_ylim(len(estimates) - 0.5, -0.5)
    plot.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
    plot.yaxis.grid(False)


def _legend_entry(name: str, curves: Curves) -> str:
    named = [(group, by_metric) for group, by_metric in curves if group.name == name]
    sizes = [len(group.runs) for group, _ in named]
    count = (f"{min(sizes)} to " if min(sizes) < max(sizes) else "") + plural(max(sizes), "run")
    if unfinished := sum(not run.is_finished for group, _ in named for run in group.runs):
        count += f", {unfinished} unfinished"
    if any(curve.whole < len(curve.x) for _, by_metric in named for curve in by_metric.values()):
        count += "; dashed where some have ended"
    return f"{_short_name(name)} ({count})" if name else count


def _short_name(name: str) -> str:
    """Leave out the section of each key. The tables have the whole keys."""
    return re.sub(r"(^|, )(?:model|data)\.(?=[\w.]+=)", r"\1", name)


def render(draw: Callable[[float | None], Figure], kind: str, width: float | None) -> bytes:
    """Return the file of a figure. Without a `width`, a PNG is sized for a screen and the others for a column."""
    width = width or (None if kind == "png" else COLUMN_WIDTH)
    with matplotlib.rc_context(SETTINGS | {"font.size": PAPER_FONT if width else SCREEN_FONT}):
        draw(width).savefig(file := io.BytesIO(), format=kind, dpi=300 if width else 200, metadata=NO_DATE[kind])
    return file.getvalue()


def styles(groups: Iterable[Group]) -> dict[str, Style]:
    """Give each method its colour and marker, in the legend's order. The first 56 pairs all differ."""
    colors = {group.name: group.color for group in sorted(groups, key=attrgetter("place"))}
    return {
        name: {
            "color": COLORS[index % len(COLORS)],
            "marker": MARKERS[index % len(MARKERS)],
            "markevery": (0.05 * (index % 4), 0.2),
            "markersize": 0.42 * font_size(),
            "linewidth": 0.15 * font_size(),
        }
        for name, index in colors.items()
    }


def font_size() -> float:
    return matplotlib.rcParams["font.size"]


def line_height() -> float:
    """Return the inches that a line of text takes, with the gap to the next."""
    return 1.6 * font_size() / 72


def wrapped(text: str, inches: float) -> str:
    """Break a text into lines that fit the width."""
    text = printable(shorten(text, 200))
    if (whole := _width(text, font_size())) > inches:
        for characters in range(math.ceil(len(text) * inches / whole), 1, -1):
            if all(_width(line, font_size()) <= inches for line in textwrap.wrap(text, characters)):
                return textwrap.fill(text, characters)
    return text


def add_legend(figure: Figure, entries: list[tuple[str, Style]]) -> None:
    """Put a legend below the plots, and make the figure taller by as much."""
    width = figure.get_figwidth() - 0.1
    handle = HANDLE_WIDTH * font_size() / 72
    labels = [wrapped(label, width - handle) for label, _ in entries]
    widest = max(_width(line, font_size()) for label in labels for line in label.split("\n"))
    columns = max(1, min(len(labels), int(width // (widest + handle))))
    handles = [Line2D([], [], **style) for _, style in entries]
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


@cache
def _width(line: str, size: float) -> float:
    """Return the width in inches, with a margin for a renderer's rounding."""
    return 1.05 * text_to_path.get_text_width_height_descent(line, FontProperties(size=size), ismath=False)[0] / 72
