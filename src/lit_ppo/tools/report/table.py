"""The report's Markdown: a row for each group, and one for each run."""

import html
import re

import numpy as np

from lit_ppo.support.errors import plural, shorten
from lit_ppo.tools.report.intervals import estimate, interquartile_mean
from lit_ppo.tools.report.runs import Group, Run, printable

METHOD = (
    "Each cell is the interquartile mean of the runs' last values, with a 95% percentile bootstrap interval over the "
    "runs. With fewer than four runs that is their mean, and the interval is too narrow. Unfinished runs are left out, "
    "unless a group has no other: its runs are then compared at the last step that all of them reached. A run that "
    "a callback stopped early counts as finished."
)
# What Markdown could take for formatting, maths or a link. An underscore inside a word is none.
MARKUP = re.compile(r"[\\`*~$|@]|(?<![^\W_])_|_(?![^\W_])|\](?=\()|(?<=!)\[|:(?=//)|(?<=www)\.")


def summary(groups: list[Group], metrics: list[str]) -> str:
    rows = []
    for group in groups:
        runs, cells = group.scored, []
        end = min((run.steps for run in runs), default=0)
        for metric in metrics:
            values = [value for run in runs if (value := _last(run, metric, end)) is not None]
            cell = str(estimate(np.array(values), interquartile_mean)) if values else ""
            cells.append(f"{cell} ({len(values)} of {len(runs)} runs)" if 0 < len(values) < len(runs) else cell)
        longest = max(run.steps for run in runs) if any(run.stopped_early for run in runs) else end
        steps = f"{end:,} to {longest:,}" if longest > end else f"{end:,}"
        rows.append([group.env, group.label, str(len(runs)), steps, *cells, _notes(group)])
    return _table(["Env", "Settings", "Runs", "Steps", *metrics, "Notes"], rows)


def by_run(groups: list[Group], metrics: list[str]) -> str:
    rows = []
    for group in groups:
        for run in group.runs:
            values = (_last(run, metric, run.steps) for metric in metrics)
            cells = ["" if value is None else f"{value:.6g}" for value in values]
            progress = run.steps / run.config["data.total_steps"]
            state = "stopped early" if run.is_finished else "unfinished"
            note = f"{state}, at {progress:.0%}" if progress < 1 else ""
            rows.append([str(run.path), group.label, _seed(run), f"{run.steps:,}", *cells, note])
    return _table(["Run", "Settings", "Seed", "Steps", *metrics, "Notes"], rows)


def _last(run: Run, metric: str, end: int) -> float | None:
    steps, values = run.series(metric)
    values = values if run.is_finished else values[steps <= end]
    return values[-1] if len(values) else None


def _notes(group: Group) -> str:
    notes, unfinished = [], sum(not run.is_finished for run in group.runs)
    if unfinished == len(group.runs):
        notes.append(f"unfinished, of {group.runs[0].config['data.total_steps']:,.0f} steps")
    elif unfinished:
        notes.append(f"{plural(unfinished, 'unfinished run')} left out")
    if early := sum(run.stopped_early for run in group.runs):
        notes.append(f"{plural(early, 'run')} stopped early")
    if len({_seed(run) for run in group.scored}) < len(group.scored):
        notes.append("some runs share a seed, so they are not independent")
    return "; ".join(notes)


def _seed(run: Run) -> str:
    return str(run.config.get("seed_everything"))


def _as_text(cell: str) -> str:
    return html.escape(MARKUP.sub(r"\\\g<0>", printable(shorten(cell, 2000))), quote=False)


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, without the columns that are empty."""
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [[_as_text(line[index]) for index in kept] for line in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
