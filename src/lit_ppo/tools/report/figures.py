"""The report's two figures: the learning curves, and the comparison of methods."""

import math
import re
from itertools import product

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lit_ppo.support.errors import plural
from lit_ppo.tools.report.comparison import Comparison
from lit_ppo.tools.report.curves import Curves
from lit_ppo.tools.report.intervals import Estimate
from lit_ppo.tools.report.runs import STEPS
from lit_ppo.tools.report.style import Style, add_legend, font_size, line_height, styles, wrapped

SCREEN_WIDTH = 4.6  # inches, of one plot
TITLES = {
    STEPS: "Env steps",
    "time/seconds": "Wall time (s)",
    "episode/return": "Training return",
    "eval/return": "Evaluation return",
    "episode/cost": "Training cost",
}


def draw_curves(curves: Curves, metrics: list[str], x: str, width: float | None) -> Figure:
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
    titles = {task: wrapped(task, plot_width - 2 * line_height()) for task, _ in panels}
    lines = 3.5 + max(title.count("\n") for title in titles.values())
    figure = Figure(figsize=(width, rows * (plot_height + lines * line_height())), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    by_name = styles(group.name for group, _ in curves)
    for index, (task, metric) in enumerate(panels):
        plot = figure.add_subplot(grid[index])
        _plot_curves(plot, [(group, by_metric) for group, by_metric in curves if group.task == task], metric, by_name)
        plot.set(xlim=(0, None), xlabel=wrapped(TITLES.get(x, x), 0.7 * plot_width))
        plot.set_ylabel(wrapped(TITLES.get(metric, metric), plot_height + line_height()))
        if len(titles) > 1 or index < columns:
            is_short = wrapped(task, plot_width - 5 * line_height()) == task  # a long one reaches over the y axis
            plot.set_title(titles[task], loc="center" if is_short else "right")
        if plot.lines:
            plot.xaxis.set_major_locator(MaxNLocator(2 if plot_width < 2 else 5, steps=[1, 2, 2.5, 5, 10]))
            plot.xaxis.set_major_formatter(EngFormatter(sep="") if x == STEPS else "{x:g}")
    figure.align_ylabels()
    add_legend(figure, [(_legend_entry(name, curves), style) for name, style in by_name.items()])
    return figure


def draw_comparison(comparison: Comparison, names: list[str], width: float | None) -> Figure:
    """Draw the interquartile means, any probabilities of improvement, and the performance profiles."""
    width = width or SCREEN_WIDTH
    methods = comparison.methods
    by_name = styles(names)
    score = ("Normalised " if comparison.bounds else "") + TITLES.get(comparison.metric, comparison.metric).lower()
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
        (line,) = plot.plot(curve.x[:solid], curve.value[:solid], **style)
        if solid == 1:
            line.set_markevery(None)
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
