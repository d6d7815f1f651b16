"""Score whole settings on twelve tasks, none of which gets a setting of its own. It needs the dev extra.

    python benchmarks/defaults.py                                    # writes the table
    python benchmarks/defaults.py defaults muon --search --seeds 1   # only reports

A run's score is its greedy return at the end, on a scale from random play at 0 to the task's reference at 1. A search
sees neither a third of the tasks, nor the seeds that the figures are measured on. The same command continues a suite.
"""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml
from parts.sb3_peer import EPISODES, random_return, train_sb3
from parts.table import interval, seeds_text, write_rows
from parts.training import CLASSIC, SEEDS, Bench, command, evaluated_once, last

STEPS = 300_000
FIRST_SEARCH_SEED = 100
# The return that counts as 1. For MuJoCo it is the better of Tianshou's and the RL Zoo's PPO at 1M steps, for DM
# Control the highest possible, and for the others Gymnasium's threshold.
SEARCHED = {
    "envpool:Hopper-v5": 2609,
    "envpool:HalfCheetah-v5": 5819,
    "envpool:CartpoleSwingup-v1": 1000,
    "envpool:ReacherEasy-v1": 1000,
    "envpool:FingerSpin-v1": 1000,
    "envpool:LunarLander-v3": 200,
    "envpool:LunarLanderContinuous-v3": 200,
    "envpool:Acrobot-v1": -100,
}
KEPT_OUT = {
    "envpool:Walker2d-v5": 3589,
    "envpool:BallInCupCatch-v1": 1000,
    "envpool:BipedalWalker-v3": 300,
    "envpool:CartPole-v1": 475,
}
DISCRETE = {"envpool:LunarLander-v3", "envpool:Acrobot-v1", "envpool:CartPole-v1"}
BOX_KEYS = ("--model.network.head", "--model.network.log_std_init")  # a run with discrete actions refuses them

SETTINGS = {
    "classic": CLASSIC,
    "defaults": "",
    "muon": "--model.optimizer=muon",
    "bins": "--model.network.head=bins",
    "categorical": "--model.network.value_head=categorical",
    "residual": "--model.network.body=residual --model.network.hidden_sizes=[64]",
}
PEER = "sb3"
IN_THE_TABLE = [PEER, "classic", "defaults"]


def train(name: str, tasks: dict[str, float], bench: Bench, steps: int, seeds: range) -> dict[str, list[Path]]:
    """Return each task's runs of one setting."""
    if name == PEER:
        runs = {task: [bench.folder / name / short(task) / str(seed) for seed in seeds] for task in tasks}
        with ProcessPoolExecutor(bench.jobs) as pool:
            jobs = [pool.submit(train_sb3, task, steps, run) for task in tasks for run in runs[task]]
            for job in jobs:
                job.result()
        return runs

    runs = {}
    for task in tasks:
        own = [option for option in SETTINGS[name].split() if task not in DISCRETE or not option.startswith(BOX_KEYS)]
        options = f"{' '.join(own)} --data.env {task} --data.total_steps {steps} {evaluated_once(EPISODES)}"
        runs[task] = bench.train(options, seeds, f"{name}/{short(task)}")
    return runs


def short(task: str) -> str:
    return task.removeprefix("envpool:")


def report(names: list[str], tasks: dict[str, float], folder: Path) -> dict[str, str]:
    """Compare the settings with the first of them, and return each one's interquartile mean with its interval."""
    bounds = folder / "bounds.yaml"
    bounds.write_text(yaml.safe_dump({task: [random_return(task), reference] for task, reference in tasks.items()}))
    words = [str(folder / name) for name in names] + [f"--label={folder / name}={name}" for name in names]
    words += [f"--baseline={names[0]}"] if len(names) > 1 else []
    words += ["--metric=eval/return", "--metric=time/seconds", f"--bounds={bounds}", f"--output={folder / 'report'}"]
    print(command(["report", *words]))

    comparison = (folder / "report" / "report.md").read_text().partition("## Comparison")[2]
    cells = dict(re.findall(r"^\| (\w+) \| \d+ \| (.*?) \|", comparison, re.MULTILINE))
    return {name: re.sub(r"[^][, ]+", lambda figure: f"{float(figure[0]):.2f}", cell) for name, cell in cells.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=IN_THE_TABLE, help=", ".join([*SETTINGS, PEER]))
    parser.add_argument("--folder", type=Path, default=Path("runs/defaults"), help="Where the runs are kept.")
    parser.add_argument("--jobs", type=int, default=2, help="How many runs train at a time.")
    parser.add_argument("--search", action="store_true", help="Use only the tasks and the seeds that may be tuned on.")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="How many seeds to train.")
    parser.add_argument("--steps", type=int, default=STEPS, help="The length of each run.")
    options = parser.parse_args()
    if unknown := set(options.names) - {*SETTINGS, PEER}:
        parser.error(f"no setting is called {unknown.pop()}")

    parts = {"search": SEARCHED} if options.search else {"searched": SEARCHED, "kept_out": KEPT_OUT}
    first_seed = FIRST_SEARCH_SEED if options.search else SEEDS[0]
    seeds = range(first_seed, first_seed + options.seeds)
    rows = {"seeds": [seeds_text(seeds)] * len(options.names)}
    for part, tasks in parts.items():
        bench = Bench(options.folder / str(options.steps) / part, options.jobs)
        runs = [train(name, tasks, bench, options.steps, seeds) for name in options.names]
        rows |= {short(task): [interval(last(own[task], "eval/return")) for own in runs] for task in tasks}
        means = report(options.names, tasks, bench.folder)
        rows[part] = [f"**{means[name]}**" for name in options.names]

    if (options.names, options.steps, options.search) == (IN_THE_TABLE, STEPS, False):
        write_rows("defaults.py", ["Task", "Stable-Baselines3", "`overlays/classic`", "The defaults"], rows, rows)


if __name__ == "__main__":
    main()
