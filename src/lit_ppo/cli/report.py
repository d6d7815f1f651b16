"""Compare runs. Those whose configs differ only in the seed form a group.

Writes curves.png, with each group's interquartile mean and 95% bootstrap interval, and report.md, with the tables.
"""

import io

from lit_ppo.cli.options import Options
from lit_ppo.runtime.storage.files import write_atomically
from lit_ppo.support.errors import BadInput, suggestion


def report(arguments: list[str]) -> int:
    parser = Options("report", __doc__)
    parser.add_path("runs", nargs="+", metavar="RUN", help="a run's folder, or one that holds runs")
    parser.add_path("--output", default="report", metavar="DIR", help="(default: report)")
    meaning = "a column of metrics.csv; may be repeated (default: the returns, and any cost)"
    parser.add_argument("--metric", action="append", help=meaning)
    parser.add_argument("--ignore", action="append", default=[], metavar="KEY", help="a config key not to group by")
    options, _ = parser.read(arguments)

    from lit_ppo.tools.report import curves, runs, table

    found = runs.find_runs(options.runs)
    logged = {name for run in found for name in run.columns if len(run.series(name)[0])}
    if not logged:
        raise BadInput("None of these runs has finished an epoch, so there is nothing to report.")
    for metric in set(options.metric or ()) - logged:
        raise BadInput(f"--metric: no run has logged {metric!r}.{suggestion(metric, logged)}")
    for key in set(options.ignore) - (keys := {key for run in found for key in run.config}):
        raise BadInput(f"--ignore: no run has the key {key}.{suggestion(key, keys)}")
    costs = ["episode/cost"] if any(run.series("episode/cost")[1].any() for run in found) else []
    returns = [name for name in ("episode/return", "eval/return") if name in logged] or ["episode/return"]
    metrics, groups = list(dict.fromkeys(options.metric or returns + costs)), runs.group(found, options.ignore)

    summary, folder = table.summary(groups, metrics), options.output
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"--output must be a folder, but {folder} is a file.")
    curves.draw(groups, metrics).savefig(picture := io.BytesIO(), format="png", dpi=200)
    by_run = table.by_run(groups, metrics)
    parts = ["# Report", summary, table.METHOD, "![Learning curves](curves.png)", "## Runs", by_run]
    write_atomically(folder / "curves.png", picture.getvalue())
    write_atomically(folder / "report.md", ("\n\n".join(parts) + "\n").encode())
    print(f"{summary}\n\nWrote {folder / 'report.md'} and {folder / 'curves.png'}")
    return 0
