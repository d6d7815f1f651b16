"""Pendulum at batch sizes 1, 1/4 and 1/16, with PPO-EWMA's recipe and without. Prints a table and draws the curves.

python benchmarks/batch_size.py   # the table in docs/batch-size.md

Runs are kept in --folder, so it can be stopped and started again. Other options go to every `fit`.
"""

import math
from pathlib import Path

import numpy as np
from common import CLASSIC, parser_of, read, train_all
from matplotlib.figure import Figure

SEEDS, DIVISORS = 5, (1, 4, 16)
TASK = (
    f"{CLASSIC} --data.env Pendulum-v1 --data.gamma 0.95 --data.total_steps 196608 --data.rollout_steps 32 "
    "--data.passes 1 --data.num_minibatches 8 "
    "--evaluation.every_steps 12288 --evaluation.episodes 16 --evaluation.deterministic false"
)
ENVS, RATE, DECAY = 64, 4e-3, 0.889  # at batch size 1
TITLES = {
    "recipe": "PPO-EWMA with the recipe",
    "ewma": "PPO-EWMA, settings unchanged",
    "ppo": "PPO, settings unchanged",
}


def options(arm: str, divisor: int) -> str:
    c = divisor if arm == "recipe" else 1
    age, span = c * DECAY / (1 - DECAY), c
    ewma = f"--model.ewma.decay {age / (age + 1):.4f} --model.ewma.advantage_decay {(span - 1) / (span + 1):.4f}"
    return (
        f"{TASK} --data.num_envs {ENVS // divisor} --model.learning_rate {RATE / math.sqrt(c)} {ewma * (arm != 'ppo')}"
    )


def curves(runs: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The steps, and [seeds, evaluations]. Training returns would lag by more, the more envs there are."""
    tables = [table[~np.isnan(table["eval/return"])] for table in map(read, runs)]
    return tables[0]["env_steps"], np.array([table["eval/return"] for table in tables])


def main() -> None:
    arguments, extra = parser_of(__doc__, "runs/batch_size").parse_known_args()
    # At size 1 the recipe changes nothing, so those two arms share their runs.
    folders = {
        (arm, c): arguments.folder / ("ewma" if (arm, c) == ("recipe", 1) else arm) / str(c)
        for arm in TITLES
        for c in DIVISORS
    }
    runs = train_all({folder: (options(*key), SEEDS) for key, folder in folders.items()}, extra, arguments.jobs)

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    plots = figure.subplots(1, len(TITLES), sharey=True)
    print(
        "| Settings | Batch size | Mean over the run | At the end | Mean gap to size 1's curve |\n" + "|---" * 5 + "|"
    )
    for (arm, title), plot in zip(TITLES.items(), plots, strict=True):
        for c in DIVISORS:
            (steps, values), size = curves(runs[folders[arm, c]]), "1" if c == 1 else f"1/{c}"
            mean, error = values.mean(0), values.std(0, ddof=1) / math.sqrt(SEEDS)
            plot.plot(steps / 1000, mean, label=f"batch size {size}")
            plot.fill_between(steps / 1000, mean - error, mean + error, alpha=0.2, linewidth=0)
            gap = np.abs(mean - curves(runs[folders[arm, 1]])[1].mean(0)).mean()
            cells = (
                f"{x.mean():.0f} ± {x.std(ddof=1) / math.sqrt(SEEDS):.0f}" for x in (values.mean(1), values[:, -1])
            )
            print(f"| {title} | {size} | {' | '.join(cells)} | {f'{gap:.0f}' * (c > 1)} |")
        plot.set(title=title, xlabel="env steps, thousands")
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].set_ylabel("eval/return")
    plots[0].legend(frameon=False)
    figure.savefig(arguments.folder / "curves.png", dpi=100)
    print(f"The curves are in {arguments.folder / 'curves.png'}")


if __name__ == "__main__":
    main()
