"""`report`: comparing runs in tables and figures."""

from argparse import Namespace
from operator import eq

from lit_ppo.cli.options import FIGURE_FORMATS, X_AXES
from lit_ppo.runs.storage.files import write_output
from lit_ppo.runs.storage.provenance import SOURCE
from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.errors import BadInput, suggestion
from lit_ppo.support.sharing import remember_secrets, shareable
from lit_ppo.tools.report import colors, comparison, groups, runs
from lit_ppo.tools.report.figures import Texts
from lit_ppo.tools.report.pages import Report
from lit_ppo.tools.report.runs import Run

RETURNS = ["episode/return", "eval/return"]
CURRENT = "rollout/return"  # is plotted in place of the first, which lags. One value of it is too noisy for a table
COST = "episode/cost"


def report(options: Namespace, keeps_colors: bool = False) -> int:
    """With `keeps_colors`, later reports on the runs in the output folder give each method the same colour."""
    if options.output.exists() and not options.output.is_dir():
        raise BadInput(f"--output must be a folder, but {options.output} is a file.")

    found = runs.find_runs(options.runs, [options.x, *(options.metric or [*RETURNS, CURRENT, COST])])
    _check(found, options)
    remember_secrets([run.config for run in found])
    returns = [name for name in RETURNS if _is_logged(name, found)] or RETURNS[:1]
    costs = [COST] if any(run.series(COST)[1].any() for run in found) else []
    metrics = list(dict.fromkeys(options.metric or [*_with_tasks(returns, found), *costs]))
    plotted = metrics if options.metric else [_current(metric, found) for metric in metrics]
    if len(options.ylabel) not in (0, 1, len(plotted)):
        raise BadInput(f"Give --ylabel once, or once for each of {', '.join(plotted)}.")
    is_evaluated = all(_is_logged(returns[-1], [run]) for run in found if run.is_finished)
    score = options.metric[0] if options.metric else returns[-1] if is_evaluated else returns[0]

    grouped = groups.group(found, options.ignore, options.task)
    groups.name_groups(grouped, options.label)
    colors.choose(grouped)
    chosen = None if options.baseline is None else groups.baseline_name(grouped, options.baseline)
    of_baseline = [group for group in grouped if group.name == chosen]
    bounds = options.bounds and {shareable(task): pair for task, pair in read_config(options.bounds).items()}
    groups.make_shareable(grouped)
    baseline = of_baseline[0].name if of_baseline else None
    whole = Report(grouped, metrics, plotted, comparison.compare(grouped, score, baseline, bounds))
    texts = Texts(options.title, options.xlabel, options.ylabel)
    files = whole.tables(options.format) | whole.figures(options.format, options.x, texts, options.width)
    if keeps_colors:
        colors.keep(grouped, options.output)
    for name, content in files.items():
        write_output(options.output / name, content)
    print(f"{whole.headline()}\n\nWrote {options.output / 'report.md'}, and beside it {', '.join([*files][1:])}")
    names_of_ours = (f"{stem}.{kind}" for stem in ("curves", "comparison") for kind in FIGURE_FORMATS)
    others = [name for name in (*names_of_ours, "comparison.tex", "profiles.csv") if name not in files]
    if stale := [name for name in others if (options.output / name).exists()]:
        print(f"These are still from an earlier report: {', '.join(stale)}")
    return 0


def _check(runs: list[Run], options: Namespace) -> None:
    if not any(run.steps for run in runs):
        raise BadInput("None of these runs has finished an epoch, so there is nothing to report.")
    for option, column in [("--x", options.x), *(("--metric", metric) for metric in options.metric or ())]:
        if not _is_logged(column, runs):
            columns = {name for run in runs for name in run.names} - {column}
            raise BadInput(f"{option}: no run has logged {column!r}.{suggestion(column, columns | X_AXES.keys())}")
    for run in runs:
        if ((x := run.series(options.x)[1])[1:] < x[:-1]).any():
            raise BadInput(f"{options.x} falls during {run.path}, so it cannot be the x axis.")
    keys = {SOURCE, *(key for run in runs for key in run.config)}
    for option in ("ignore", "task"):
        for key in set(getattr(options, option)) - keys:
            raise BadInput(f"--{option}: no run has the key {key}.{suggestion(key, keys)}")


def _with_tasks(metrics: list[str], runs: list[Run]) -> list[str]:
    tasks = dict.fromkeys(name for run in runs for name in run.task_names)
    of_tasks = [f"{metric}/{task}" for metric in metrics for task in tasks]
    return [*metrics, *(column for column in of_tasks if _is_logged(column, runs))]


def _current(metric: str, runs: list[Run]) -> str:
    """Return the metric's current form, unless some run has not had it from its start, as one of an older release."""
    current = metric.replace(RETURNS[0], CURRENT, 1)
    starts = ([run.series(column)[0][:1].tolist() for run in runs] for column in (metric, current))
    return current if eq(*starts) else metric


def _is_logged(column: str, runs: list[Run]) -> bool:
    return any(len(run.series(column)[0]) for run in runs)
