"""Compare runs. Runs that differ only in the seed form a group. Their code counts, and so do changes on a resume.

It writes tables in Markdown and LaTeX, and each group's learning curve: the interquartile mean with a 95% bootstrap
interval. With a --baseline or several tasks, it also compares the methods.
"""

from argparse import Namespace
from typing import TYPE_CHECKING

from lit_ppo.cli.options import Options
from lit_ppo.cli.values import convert
from lit_ppo.runs.storage.outputs import write_output
from lit_ppo.runs.storage.provenance import SOURCE
from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.errors import BadInput, choice, number, suggestion
from lit_ppo.support.sharing import remember_secrets, shareable

if TYPE_CHECKING:
    from lit_ppo.tools.report.runs import Run

FORMATS = ("png", "pdf", "svg")
X_AXES = {"steps": "env_steps", "time": "time/seconds"}
RETURNS, COST = ["episode/return", "eval/return"], "episode/cost"


def report(arguments: list[str]) -> int:
    options = _options(arguments)

    from lit_ppo.tools.report import comparison, groups, names, runs
    from lit_ppo.tools.report.files import Report

    found = runs.find_runs(options.runs, [options.x, *(options.metric or [*RETURNS, COST])])
    _check(found, options)
    remember_secrets([run.config for run in found])
    returns = [name for name in RETURNS if _is_logged(name, found)] or RETURNS[:1]
    costs = [COST] if any(run.series(COST)[1].any() for run in found) else []
    metrics = list(dict.fromkeys(options.metric or returns + costs))
    is_evaluated = all(_is_logged(returns[-1], [run]) for run in found if run.is_finished)
    score = options.metric[0] if options.metric else returns[-1] if is_evaluated else returns[0]

    grouped = groups.group(found, options.ignore, options.task)
    names.name_groups(grouped, options.label)
    chosen = None if options.baseline is None else names.baseline_name(grouped, options.baseline)
    of_baseline = [group for group in grouped if group.name == chosen]
    bounds = options.bounds and {shareable(task): pair for task, pair in read_config(options.bounds).items()}
    names.make_shareable(grouped)
    baseline = of_baseline[0].name if of_baseline else None
    whole = Report(grouped, metrics, comparison.compare(grouped, score, baseline, bounds))
    files = whole.tables(options.format) | whole.figures(options.format, options.x, options.width)
    for name, content in files.items():
        write_output(options.output / name, content)
    print(f"{whole.headline()}\n\nWrote {options.output / 'report.md'}, and beside it {', '.join([*files][1:])}")
    names_of_ours = (f"{stem}.{kind}" for stem in ("curves", "comparison") for kind in FORMATS)
    others = [name for name in (*names_of_ours, "comparison.tex", "profiles.csv") if name not in files]
    if stale := [name for name in others if (options.output / name).exists()]:
        print(f"These are still from an earlier report: {', '.join(stale)}")
    return 0


def _options(arguments: list[str]) -> Namespace:
    parser = Options("report", __doc__)
    parser.add_path("runs", nargs="+", metavar="RUN", help="A run's folder, or a folder that holds runs.")
    parser.add_path("--output", default="report", metavar="DIR", help="The folder to write to. (default: report)")
    meaning = "One or more file formats for the figures. (default: png)"
    parser.add_argument("--format", default="png", metavar="png,pdf,svg", help=meaning)
    meaning = "The width of the figures. (default for PDF and SVG: 3.25, which is one column of a paper)"
    parser.add_argument("--width", metavar="INCHES", help=meaning)
    meaning = "A column of metrics.csv to report. Repeat the option for more. (default: the returns, and any cost)"
    parser.add_argument("--metric", action="append", help=meaning)
    parser.add_argument("--x", default="steps", metavar="steps|time|COLUMN", help="The x axis. (default: steps)")
    meaning = "Call a group TEXT. NAME is the group's settings, or a folder that holds it. Repeat the option for more."
    parser.add_argument("--label", action="append", default=[], metavar="NAME=TEXT", help=meaning)
    parser.add_argument("--baseline", metavar="NAME", help="The group that the others are compared with.")
    meaning = "Group runs together even if they differ in this config key. The key `source` stands for their code."
    parser.add_argument("--ignore", action="append", default=[], metavar="KEY", help=meaning)
    meaning = "Treat each value of this config key as a separate task, like the values of data.env."
    parser.add_argument("--task", action="append", default=[], metavar="KEY", help=meaning)
    meaning = "A YAML file with the scores that count as 0 and 1 on each task. (default: the worst and the best run)"
    parser.add_path("--bounds", metavar="FILE", help=meaning)
    options, _ = parser.read(arguments)
    options.format = list(
        dict.fromkeys(choice("--format", kind.strip(), FORMATS) for kind in options.format.split(","))
    )
    options.width = (
        None if options.width is None else number("--width", convert("--width", options.width, float), 2, 30)
    )
    options.x = X_AXES.get(options.x, options.x)
    if options.output.exists() and not options.output.is_dir():
        raise BadInput(f"--output must be a folder, but {options.output} is a file.")
    return options


def _check(runs: "list[Run]", options: Namespace) -> None:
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


def _is_logged(column: str, runs: "list[Run]") -> bool:
    return any(len(run.series(column)[0]) for run in runs)
