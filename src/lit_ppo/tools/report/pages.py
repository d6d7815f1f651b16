"""The report's files: its tables, and the sentences that say how to read them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from lit_ppo.runs.storage.files import csv_bytes
from lit_ppo.support.errors import plural
from lit_ppo.support.sharing import shareable
from lit_ppo.tools.report.comparison import ENOUGH_RUNS, Comparison
from lit_ppo.tools.report.figures import Curves, Texts, curves_of, draw_comparison, draw_curves, render
from lit_ppo.tools.report.groups import Group
from lit_ppo.tools.report.intervals import Estimate, estimate, even_decimals, interquartile_mean
from lit_ppo.tools.report.markup import Table, latex_table, markdown_table, markdown_text
from lit_ppo.tools.report.runs import Run, title_of

METHOD = (
    "Each cell is the interquartile mean of the runs' last values, with a 95% percentile bootstrap interval over the "
    "runs. With fewer than four runs that is their mean, and the interval is too narrow. Failed and unfinished runs "
    "are counted under Notes and left out of the cells, unless a group has no other: its runs are then compared at the "
    "last step that all of them reached. A run that a callback stopped early counts as finished."
)
IMPROVEMENT = (
    "The probability of improvement is the chance that a run scores higher than one of the baseline, averaged over the "
    "tasks. If its interval holds 0.5, the two are too close to tell with these seeds."
)
NOT_COMPARED = (
    "The tasks are not pooled, since no two methods have finished runs on all of them. A method is the groups of one "
    "name, so give those with different settings one `--label`."
)


@dataclass
class Report:
    groups: list[Group]
    metrics: list[str]  # of the tables
    plotted: list[str]
    comparison: Comparison | None

    def headline(self) -> str:
        """Return what the command prints."""
        parts = [markdown_table(summary(self.groups, self.metrics))]
        parts += [markdown_table(by_method(self.comparison))] if self.comparison else []
        return "\n\n".join(filter(None, [*parts, too_few_seeds(self.groups)]))

    def tables(self, formats: list[str]) -> dict[str, bytes]:
        groups, metrics, comparison = self.groups, self.metrics, self.comparison
        shown = min(formats, key=["png", "svg", "pdf"].index)
        link = "" if shown == "pdf" else "!"  # Markdown cannot show a PDF in place
        parts = [
            "# Report",
            markdown_table(summary(groups, metrics)),
            too_few_seeds(groups),
            METHOD,
            f"{link}[Learning curves](curves.{shown})",
        ]
        files = {"report.tex": latex_table(summary(groups, metrics, is_for_paper=True))}
        if comparison:
            parts += [
                "## Comparison",
                markdown_table(by_method(comparison)),
                *comparison_method(comparison),
                f"{link}[The comparison](comparison.{shown})",
            ]
            files["comparison.tex"] = latex_table(by_method(comparison, is_for_paper=True))
        elif len({group.task for group in groups}) > 1:
            parts.append(NOT_COMPARED)
        parts += ["## Runs", markdown_table(by_run(groups, metrics))]
        files = {"report.md": "\n\n".join(filter(None, parts))} | files
        return {name: f"{text}\n".encode() for name, text in files.items()}

    def figures(self, formats: list[str], x: str, texts: Texts, width: float | None) -> dict[str, bytes]:
        """Return the figures, and the numbers that they show."""
        curves = curves_of(self.groups, self.plotted, x)
        drawings = {"curves": partial(draw_curves, curves, self.plotted, x, texts)}
        files = {"curves.csv": csv_bytes(curve_rows(curves, x))}
        if self.comparison:
            drawings["comparison"] = partial(draw_comparison, self.comparison, self.groups)
            files["profiles.csv"] = csv_bytes(profile_rows(self.comparison))
        return files | {
            f"{name}.{kind}": render(draw, kind, width) for name, draw in drawings.items() for kind in formats
        }


def summary(groups: list[Group], metrics: list[str], is_for_paper: bool = False) -> Table:
    """Yield a row for each group. For a paper, its name stands for its settings, and the headers are in words."""
    headers = map(title_of, metrics) if is_for_paper else metrics
    yield ["Env", "Method" if is_for_paper else "Label", "Settings", "Runs", "Steps", *headers, "Notes"]
    columns = [_scores(groups, metric, is_for_paper) for metric in metrics]
    for group, *cells in zip(groups, *columns, strict=True):
        runs = group.scored
        longest = max(run.steps for run in runs) if any(run.stopped_early for run in runs) else group.end
        steps = f"{group.end:,} to {longest:,}" if longest > group.end else f"{group.end:,}"
        names = [group.name, ""] if is_for_paper else [group.name * (group.name != group.settings), group.settings]
        yield [group.task, *names, str(len(runs)), steps, *cells, _notes(group)]


def _scores(groups: list[Group], metric: str, is_for_paper: bool) -> Iterator[str]:
    scores = [group.scores(metric) for group in groups]
    estimates = [estimate(values, interquartile_mean) if len(values) else None for values in scores]
    cells = _cells(estimates, [group.task for group in groups], is_for_paper)
    for group, values, cell in zip(groups, scores, cells, strict=True):
        runs = len(group.scored)
        yield f"{cell} ({len(values)} of {runs} runs)" if 0 < len(values) < runs else cell


def _cells(estimates: list[Estimate | None], tasks: list[str], is_for_paper: bool) -> list[str]:
    """Write a column. For a paper, all of it has the same decimals."""
    by_task = [[found for found, of in zip(estimates, tasks, strict=True) if found and of == task] for task in {*tasks}]
    write = partial(Estimate.with_decimals, decimals=even_decimals(by_task)) if is_for_paper else str
    return [write(found) if found else "" for found in estimates]


def too_few_seeds(groups: list[Group]) -> str:
    """Return a warning if some group is too small, and otherwise ""."""
    if (fewest := min(len(group.scored) for group in groups)) >= ENOUGH_RUNS:
        return ""
    return (
        f"There are too few seeds to tell a real difference from chance: a group has {plural(fewest, 'run')}, and the "
        f"intervals need at least {ENOUGH_RUNS}."
    )


def by_run(groups: list[Group], metrics: list[str]) -> Table:
    top = Path(os.path.commonpath([run.path.resolve() for group in groups for run in group.runs])).parent
    yield ["Run", "Settings", "Seed", "Steps", *metrics, "Notes"]
    for group in groups:
        for run in group.runs:
            cells = ["" if (value := run.last(metric)) is None else f"{value:.6g}" for metric in metrics]
            progress = run.steps / run.config["data.total_steps"]
            state = "failed" if run.has_failed else "stopped early" if run.is_finished else "unfinished"
            note = f"{state}, at {min(progress, 1):.0%}" if progress < 1 or state == "failed" else ""
            yield [_shown_path(run.path, top), group.name, _seed(run), f"{run.steps:,}", *cells, note]


def by_method(comparison: Comparison, is_for_paper: bool = False) -> Table:
    yield ["Method", "Runs per task", "Interquartile mean", "Probability of improvement", "Verdict"]
    methods = comparison.methods
    one_task = [""] * len(methods)
    centres = _cells([method.interquartile_mean for method in methods], one_task, is_for_paper)
    chances = _cells([method.improvement for method in methods], one_task, is_for_paper)
    for method, centre, chance in zip(methods, centres, chances, strict=True):
        runs = f"{min(method.runs)} to {max(method.runs)}" if len(set(method.runs)) > 1 else str(method.runs[0])
        runs += f" ({method.failures} failed)" if method.failures else ""
        runs += f" ({method.unfinished} unfinished left out)" if method.unfinished else ""
        improvement = "baseline" if method.name == comparison.baseline else chance
        verdict = method.verdict
        compared = [other for other in comparison.methods if other.name in (method.name, comparison.baseline)]
        if verdict and (failures := sum(other.failures for other in compared)):
            verdict += f", with {plural(failures, 'failed run')} ranked last"
        yield [method.name, runs, centre, improvement, verdict]


def comparison_method(comparison: Comparison) -> list[str]:
    """Return the paragraphs that say what was compared, and how."""
    left_out = markdown_text("; ".join(name or "the runs with no label" for name in comparison.left_out))
    tied = markdown_text("; ".join(task for task, (low, high) in comparison.bounds.items() if low == high))
    sentences = [
        f"This compares the last {markdown_text(comparison.metric)} of the finished runs on "
        f"{plural(len(comparison.tasks), 'task')}. The 95% intervals are from a bootstrap that resamples the runs "
        "within each task (Agarwal et al. 2021).",
        IMPROVEMENT if comparison.baseline is not None else "",
        "A failed run ranks below every score, except in the interquartile mean, which leaves it out."
        if any(method.failures for method in comparison.methods)
        else "",
        "A task with more runs weighs more in the interquartile mean."
        if any(len(set(method.runs)) > 1 for method in comparison.methods)
        else "",
        f"These lack finished runs on some task, and are left out: {left_out}." if left_out else "",
        f"All runs have the same score on {tied}, so each counts as 0.5 there." if tied else "",
        "Scores are normalised by these bounds:" if comparison.bounds else "",
    ]
    rows = [[task, f"{low:.6g}", f"{high:.6g}"] for task, (low, high) in comparison.bounds.items()]
    table = markdown_table([["Env", "Counts as 0", "Counts as 1"], *rows]) if rows else ""
    return [" ".join(filter(None, sentences)), table]


def curve_rows(curves: Curves, x: str) -> Iterator[list[str | float | None]]:
    """Yield the header and the rows of `curves.csv`. A single run has no interval, so those cells are empty."""
    yield ["env", "label", "metric", x, "iqm", "low", "high", "runs"]
    for group, by_metric in curves:
        for metric, curve in by_metric.items():
            for point in zip(*(column.tolist() for column in curve), strict=True):
                yield [group.task, group.name, metric, *(None if np.isnan(cell) else cell for cell in point)]


def profile_rows(comparison: Comparison) -> Iterator[list[str | float | None]]:
    """Yield the header and the rows of `profiles.csv`."""
    yield ["label", "threshold", "share_above", "low", "high"]
    for method in comparison.methods:
        for point in np.vstack([comparison.thresholds, method.profile]).T.tolist():
            yield [method.name, *(None if np.isnan(cell) else cell for cell in point)]


def _notes(group: Group) -> str:
    if any(run.is_finished for run in group.runs):
        unfinished = f"{plural(group.unfinished, 'unfinished run')} left out"
    else:
        unfinished = f"unfinished, of {group.runs[0].config['data.total_steps']:,.0f} steps"
    early = sum(run.stopped_early for run in group.runs)
    counts = {
        f"{group.failures} of {plural(len(group.runs), 'run')} failed": group.failures,
        unfinished: group.unfinished,
        f"{plural(early, 'run')} stopped early": early,
        "some runs share a seed, so they are not independent": len(group.scored) - len(set(map(_seed, group.scored))),
    }
    return "; ".join(note for note, runs in counts.items() if runs)


def _shown_path(path: Path, top: Path) -> str:
    """Leave out the folders above the runs, and any secret in a grid's folder names."""
    parts = (path.resolve().relative_to(top) if path.is_absolute() else path).parts
    return "/".join(part if (shared := shareable(unquote(part))) == unquote(part) else shared for part in parts)


def _seed(run: Run) -> str:
    return str(run.config.get("seed_everything"))
