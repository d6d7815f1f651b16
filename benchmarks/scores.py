"""Each seed's final score, as `results.py` and `zoo.py` keep it in docs/, and the tables that they make of it."""

import csv
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from scipy import stats

DOCS = Path(__file__).parents[1] / "docs"
EPISODES = 100
COLUMNS = ["Steps", "Seeds", "Mean ± 95% interval", "Worst seed"]


def update_csv(name: str, new: list[dict], order: list[str]) -> dict[str, list[dict]]:
    """Replace the rows of the presets in `new`, keep the others, and return all rows by preset."""
    path, replaced = DOCS / name, {row["preset"] for row in new}
    old = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    rows = new + [row for row in old if row["preset"] not in replaced]
    rows.sort(key=lambda row: order.index(row["preset"]))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["preset", "seed", "steps", "score"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return by_preset(rows)


def by_preset(rows: list[dict]) -> dict[str, list[dict]]:
    return {name: [row for row in rows if row["preset"] == name] for name in dict.fromkeys(r["preset"] for r in rows)}


def scores_of(rows: list[dict]) -> list[float]:
    return [float(row["score"]) for row in rows]


def with_interval(scores: Sequence[float]) -> str:
    """Return the mean and its 95% interval, which is Student's t over the seeds."""
    half_width = stats.sem(scores) * stats.t.ppf(0.975, len(scores) - 1)
    return f"{fmean(scores):.4g} ± {float(f'{half_width:.2g}'):g}"


def cells(rows: list[dict]) -> list[str]:
    """Return one preset's `COLUMNS`."""
    scores, seeds = scores_of(rows), [int(row["seed"]) for row in rows]
    steps = f"{int(rows[0]['steps']) / 1000:,.0f}k"
    return [steps, f"{min(seeds)} to {max(seeds)}", with_interval(scores), f"{min(scores):.4g}"]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def replace_table(script: str, table: str) -> None:
    """Put the table between the script's two marks in docs/results.md."""
    mark = f"<!-- {script} -->"
    before, _, after = (DOCS / "results.md").read_text().split(mark)
    (DOCS / "results.md").write_text(f"{before}{mark}\n{table}\n{mark}{after}")
