"""Training a setting on several seeds, and reading and scoring the runs."""

import contextlib
import io
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from lit_ppo import cli

SEEDS = range(1, 6)  # presets and overlays were tuned on seeds from 100 up
CLASSIC = "--config overlays/classic"
QUIET = "--evaluation.episodes 0 --wandb.mode disabled"
EXAMPLES = Path(__file__).parents[2] / "examples"

sys.path.append(str(EXAMPLES))  # so that a setting can name an example's env


def command(words: Sequence[str]) -> str:
    """Run one of lit_ppo's commands in this process, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = cli.main(list(words))
    if code:
        sys.exit(f"{printed.getvalue()}This failed: {shlex.join(words)}")
    return printed.getvalue()


class Bench(NamedTuple):
    """Where and how one row of a table is trained. Finished runs are kept, so it can be stopped and started again."""

    folder: Path
    jobs: int = 1
    most_seeds: int | None = None
    changes: Sequence[str] = ()  # options for every `fit`

    def train(self, options: str, seeds: range = SEEDS, name: str = "") -> list[Path]:
        """Return the runs, each named after its seed. `name` tells the settings of one row apart."""
        seeds, folder = seeds[: self.most_seeds], self.folder / name
        print(f"Training {folder}", file=sys.stderr, flush=True)
        where = [f"--seeds={seeds[0]}-{seeds[-1]}", f"--jobs={self.jobs}", f"--output={folder}"]
        command(["sweep", *shlex.split(f"{QUIET} {options}"), *self.changes, *where])
        return [folder / str(seed) for seed in seeds]


def evaluated_once(episodes: int) -> str:
    """Return the options that score a run at its end alone."""
    return f"--evaluation.episodes {episodes} --evaluation.every_steps 1e12"


def read(run: Path) -> np.ndarray:
    """Return metrics.csv, whose columns can be taken by name."""
    return np.genfromtxt(run / "metrics.csv", delimiter=",", names=True, deletechars="", ndmin=1)


def last(runs: list[Path], column: str) -> list[float]:
    return [read(run)[column][-1] for run in runs]


def checkpoint(run: Path) -> Path:
    return run / "checkpoints" / "last.ckpt"


def tested(run: Path, episodes: int, options: str = "") -> dict[str, float]:
    """Return the means that `test` prints, such as "return", on episodes of the run's own seed."""
    words = ["test", f"--ckpt_path={checkpoint(run)}", f"--episodes={episodes}", f"--seed={run.name}", "--trust"]
    printed = command([*words, *shlex.split(options)])
    return {name: float(mean) for name, mean in re.findall(r"(\w+) +mean ([^ ,]+)", printed)}


def record(run: Path, episodes: int, folder: Path, options: str = "") -> None:
    """Write a dataset of the run's episodes, unless it is there."""
    if not folder.exists():
        tested(run, episodes, f"--record {shlex.quote(str(folder))} {options}")


def mean_return(env: gym.Env, act: Callable[[np.ndarray], np.ndarray], seeds: Sequence[int | None]) -> float:
    """Play an episode from each seed."""
    total = 0.0
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total += float(reward)
    return total / len(seeds)
