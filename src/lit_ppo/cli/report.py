"""`report`: comparing runs in tables and figures."""

from argparse import Namespace

from lit_ppo.cli.options import FIGURE_FORMATS, X_AXES
from lit_ppo.runs.storage.files import write_output
from lit_ppo.runs.storage.provenance import SOURCE
from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.errors import BadInput, suggestion
from lit_ppo.support.sharing import remember_secrets, shareable
from lit_ppo.tools.report import comparison, groups, runs
from lit_ppo.tools.report.pages import Report
from lit_ppo.tools.report.runs import Run

RETURNS = ["episode/return", "eval/return"]
COST = "episode/cost"


def report(options: Namespace) -> int:
    if options.output.exists() and not options.output.is_dir():
        raise BadInput(f"--output must be a folder, but {options.output} is a file.")

    found = runs.find_runs(options.runs, [options.x, *(options.metric or [*RETURNS, COST])])
    _check(found, options)
    remember_secrets([run.config for run in found])
    returns = [name for name in RETURNS if _is_logged(name, found)] or RETURNS[:1]
    costs = [COST] if any(run.series(COST)[1].any() for run in found) else []
    metrics = list(dict.fromkeys(options.metric or returns + costs))
    is_evaluated = all(_is_logged(returns[-1], [run]) for run in found if run.is_finished)
    score = options.metric[0] if options.metric else returns[-1] if is_evaluated else returns[0]

    grouped = groups.group(found, options.ignore, options.task)
    groups.name_groups(grouped, options.label)
    chosen = None if options.baseline is None else groups.baseline_name(grouped, options.baseline)
    of_baseline = [group for group in grouped if group.name == chosen]
    bounds = options.bounds and {shareable(task): pair for task, pair in read_config(options.bounds).items()}
    groups.make_shareable(grouped)
    baseline = of_baseline[0].name if of_baseline else None
    whole = Report(grouped, metrics, comparison.compare(grouped, score, baseline, bounds))
    files = whole.tables(options.format) | whole.figures(options.format, options.x, options.width)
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


def _is_logged(column: str, runs: list[Run]) -> bool:
    return any(len(run.series(column)[0]) for run in runs)
