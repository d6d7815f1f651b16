"""A table of docs/results.md: its cells, and the command line that measures its rows and writes them to the page."""

import argparse
import math
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import fmean

from scipy import stats

from parts.training import Bench, read

PAGE = Path(__file__).parents[2] / "docs" / "results.md"


def number(value: float) -> str:
    """Keep enough digits that a score just short of a round optimum, such as 499.7, is not shown as reaching it."""
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def interval(scores: Sequence[float]) -> str:
    """Return the mean with its 95% interval, which is Student's t over the seeds."""
    if len(scores) == 1:
        return f"{number(scores[0])} (one seed)"
    half_width = stats.sem(scores) * stats.t.ppf(0.975, len(scores) - 1)
    return f"{number(fmean(scores))} ± {float(f'{half_width:.2g}'):g}" if math.isfinite(half_width) else "no score"


def steps_text(steps: float) -> str:
    return f"{steps / 1e6:.2g}M" if steps >= 995_000 else f"{steps / 1e3:.0f}k"


def seeds_text(seeds: Sequence[int]) -> str:
    return f"{seeds[0]}-{seeds[-1]}" if len(seeds) > 1 else str(seeds[0])


def size(runs: list[Path]) -> list[str]:
    """Return the cells "Steps" and "Seeds"."""
    steps = max(read(run)["env_steps"][-1] for run in runs)
    return [steps_text(steps), seeds_text([int(run.name) for run in runs])]


def line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def write_rows(script: str, header: Sequence[str], rows: dict[str, Sequence[str]], order: Collection[str]) -> None:
    """Replace these rows of the table between the script's marks. A row's first cell is its name, in backticks."""
    mark = f"<!-- {script} -->"
    before, table, after = PAGE.read_text().split(mark)
    lines = {old.split("`")[1]: old for old in table.strip().splitlines()[2:]}
    lines |= {name: line([f"`{name}`", *cells]) for name, cells in rows.items()}
    kept = [line(header), "|---" * len(header) + "|", *(lines[name] for name in order if name in lines)]
    PAGE.write_text("\n\n".join([before + mark, "\n".join(kept), mark + after]))


def main(
    script: str, header: Sequence[str], names: Collection[str], measure: Callable[[str, Bench], list[str]]
) -> None:
    """Measure the rows that the command line names. `measure` returns a row's cells, without its name."""
    path = Path(script)
    description = f"{sys.modules['__main__'].__doc__}\n\nOther options go to every `fit`, for a trial."
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(names), help=f"By default all: {', '.join(names)}.")
    parser.add_argument("--folder", type=Path, default=Path("runs", path.stem), help="Where the runs are kept.")
    parser.add_argument("--jobs", type=int, default=2, help="How many runs train at a time.")
    parser.add_argument("--seeds", type=int, help="Train at most this many seeds.")
    arguments, changes = parser.parse_known_args()
    if unknown := [name for name in arguments.rows if name not in names]:
        parser.error(f"no row is called {unknown[0]}. Write an option of `fit` as --KEY=VALUE.")

    folder = arguments.folder / ("trial" if changes else "")  # a sweep refuses a folder of other settings
    print(line(header), flush=True)
    for name in arguments.rows:
        cells = measure(name, Bench(folder / name, arguments.jobs, arguments.seeds, changes))
        print(line([name, *cells]), flush=True)
        if not changes:  # a trial's figures are not those of the settings that the page describes
            write_rows(path.name, header, {name: cells}, names)
