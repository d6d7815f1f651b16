"""Score whole settings on twelve tasks, none of which gets a setting of its own. It needs the dev extra.

    python benchmarks/defaults.py defaults muon --search --seeds 1
    python benchmarks/defaults.py classic defaults sb3

A run's score is its greedy return at the end, on a scale from random play at 0 to the task's reference at 1. A search
sees neither a third of the tasks, nor the seeds that the figures are measured on. The same command continues a suite.
"""

import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import yaml
from common import CLASSIC, FIRST_SEED, parser_of, sweep
from defaults_peer import EPISODES, random_return, train_sb3

from lit_ppo import cli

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


def train(name: str, tasks: dict[str, float], folder: Path, steps: int, seeds: range, jobs: int) -> None:
    if name == PEER:
        with ProcessPoolExecutor(jobs) as pool:
            runs = [pool.submit(train_sb3, task, seed, steps, folder) for task, seed in product(tasks, seeds)]
            for run in runs:
                run.result()
        return
    length = [f"--data.total_steps={steps}", f"--evaluation.every_steps={steps}", f"--evaluation.episodes={EPISODES}"]
    for_boxes = shlex.split(SETTINGS[name])
    for_choices = [option for option in for_boxes if not option.startswith(BOX_KEYS)]
    kinds = {"box": (for_boxes, tasks.keys() - DISCRETE), "discrete": (for_choices, tasks.keys() & DISCRETE)}
    for kind, (options, envs) in kinds.items():
        grid = ["--grid", f"data.env={','.join(sorted(envs))}"]
        sweep(folder / kind, [*options, *length, *grid], len(seeds), jobs, seeds.start)


def report(names: list[str], tasks: dict[str, float], folder: Path) -> None:
    """Compare the settings with the first of them."""
    bounds = folder / "bounds.yaml"
    bounds.write_text(yaml.safe_dump({task: [random_return(task), reference] for task, reference in tasks.items()}))
    words = [str(folder / name) for name in names] + [f"--label={folder / name}={name}" for name in names]
    words += [f"--baseline={names[0]}"] if len(names) > 1 else []
    words += ["--metric=eval/return", "--metric=time/seconds", f"--bounds={bounds}", f"--output={folder / 'report'}"]
    if code := cli.main(["report", *words]):
        sys.exit(code)


def main() -> None:
    parser = parser_of(__doc__, "runs/defaults", [*SETTINGS, PEER])
    parser.add_argument("--search", action="store_true", help="Use only the tasks and the seeds that may be tuned on.")
    parser.add_argument("--seeds", type=int, default=5, help="How many seeds to train.")
    parser.add_argument("--steps", type=int, default=300_000, help="The length of each run.")
    options = parser.parse_args()

    parts = {"search": SEARCHED} if options.search else {"kept-out": KEPT_OUT, "searched": SEARCHED}
    first_seed = FIRST_SEARCH_SEED if options.search else FIRST_SEED
    seeds = range(first_seed, first_seed + options.seeds)
    for part, tasks in parts.items():
        for name in options.names:
            train(name, tasks, options.folder / part / name, options.steps, seeds, options.jobs)
        report(options.names, tasks, options.folder / part)


if __name__ == "__main__":
    main()
