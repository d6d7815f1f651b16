"""The same settings with and without `overlays/sil`, on many seeds. Prints a table and draws the curves.

python benchmarks/sil.py                  # the table in docs/self-imitation.md
python benchmarks/sil.py hopper_delayed   # hours; needs the mujoco extra

Runs are kept in --folder, so it can be stopped and started again. Other options go to every `fit`.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from runner import read, train_all, with_error


class Task(NamedTuple):
    seeds: int
    options: str


TASKS = {
    "frozenlake": Task(10, "--config frozenlake"),
    "frozenlake_slippery": Task(10, "--config frozenlake --data.env_kwargs.is_slippery true --data.total_steps 198656"),
    "doorkey_8x8": Task(8, "--config doorkey_8x8"),
    "cartpole": Task(5, "--config cartpole"),
}
ON_REQUEST = {"hopper_delayed": Task(5, "--config hopper --data.wrappers+ lit_ppo.envs.wrappers.DelayReward")}
# The sparse presets leave values raw for self-imitation's sake. Alone, PPO may do better with them normalised.
ARMS = {"ppo": "", "sil": "--config overlays/sil", "normalized": "--model.normalize_values true"}
LABELS = {"ppo": "PPO", "sil": "PPO + self-imitation", "normalized": "PPO, normalised values"}
RETURN = "episode/return"
DRAWN = [RETURN, "loss/policy", "loss/value", "loss/entropy", "loss/sil"]

Runs = dict[str, list[np.ndarray]]  # each arm's `metrics.csv` files


def table(results: dict[str, Runs]) -> str:
    lines = [
        "| Task | Steps | Seeds | With the overlay | PPO | Ratio | PPO, normalised values | Ratio |",
        "|---" * 8 + "|",
    ]
    for task, runs in results.items():
        ppo, sil, normalized = (np.array([np.nanmean(run[RETURN]) for run in runs[arm]]) for arm in ARMS)
        cells = [f"`{task}`", f"{runs['ppo'][0]['env_steps'][-1] / 1000:.0f}k", str(len(ppo)), with_error(sil)]
        for peer in ppo, normalized:
            cells += [with_error(peer), f"{sil.mean() / peer.mean():.2f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(results: dict[str, Runs]) -> Figure:
    """Means over seeds, with one standard error."""
    figure = Figure(figsize=(3.2 * len(results), 2 * len(DRAWN)), layout="constrained")
    grid = figure.subplots(len(DRAWN), len(results), sharex="col", squeeze=False)
    for (task, runs), plots in zip(results.items(), grid.T, strict=True):
        plots[0].set_title(task)
        plots[-1].set_xlabel("env steps, thousands")
        for column, plot, leftmost in zip(DRAWN, plots, grid[:, 0], strict=True):
            leftmost.set_ylabel(column)
            plot.spines[["top", "right"]].set_visible(False)
            plot.set_yscale("log" if column == "loss/value" else "linear")  # the arms' critics differ in units
            for index, arm in enumerate(ARMS):
                if any(column in run.dtype.names for run in runs[arm]):
                    steps, values = runs[arm][0]["env_steps"] / 1000, curves(runs[arm], column)
                    mean, error = values.mean(0), values.std(0, ddof=1) / np.sqrt(values.count(0))
                    plot.plot(steps, mean, color=f"C{index}", linewidth=1.2, label=LABELS[arm])
                    plot.fill_between(steps, mean - error, mean + error, color=f"C{index}", alpha=0.2, linewidth=0)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(ARMS), frameon=False)
    return figure


def curves(runs: list[np.ndarray], column: str) -> np.ma.MaskedArray:
    """[seeds, epochs], masked where a run has no value, as before its first replay."""
    return np.ma.masked_invalid([run[column] for run in runs if column in run.dtype.names])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS | ON_REQUEST))
    parser.add_argument("--folder", type=Path, default=Path("runs/sil"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments, fit_options = parser.parse_known_args()
    for task in set(arguments.tasks) - set(TASKS | ON_REQUEST):
        parser.error(f"there is no task {task}")

    settings = {}
    for task in arguments.tasks:
        seeds, options = (TASKS | ON_REQUEST)[task]
        settings |= {arguments.folder / task / arm: (f"{options} {overlay}", seeds) for arm, overlay in ARMS.items()}
    runs = train_all(settings, fit_options, arguments.jobs)

    results = {
        task: {arm: list(map(read, runs[arguments.folder / task / arm])) for arm in ARMS} for task in arguments.tasks
    }
    print(table(results))
    draw(results).savefig(arguments.folder / "curves.png", dpi=100)
    print(f"The curves are in {arguments.folder / 'curves.png'}")


if __name__ == "__main__":
    main()
