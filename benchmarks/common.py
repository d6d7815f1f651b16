"""What the benchmarks share: their options, training with `sweep`, reading the runs, and scoring a peer."""

import argparse
import contextlib
import io
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np

from lit_ppo import cli

FIRST_SEED = 1  # presets and overlays were tuned on seeds from 100 up
CLASSIC = "--config=overlays/classic"  # the network that the peers have too
QUIET = ["--evaluation.episodes=0", "--wandb.mode=disabled"]


def parser_of(description: str, folder: str, names: Collection[str] = ()) -> argparse.ArgumentParser:
    """Return a parser with --folder and --jobs. With `names`, it also takes some of those, and by default all."""

    def known(name: str) -> str:  # before Python 3.12, `choices` refuses a list as the default
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if names:
        parser.add_argument("names", nargs="*", type=known, default=list(names), help=", ".join(names))
    parser.add_argument("--folder", type=Path, default=Path(folder), help="Where the runs are kept.")
    parser.add_argument("--jobs", type=int, default=2, help="How many runs train at a time.")
    return parser


def sweep(folder: Path, options: list[str], seeds: int, jobs: int, first_seed: int = FIRST_SEED) -> list[Path]:
    """Train each seed, and return the runs. The progress goes to standard error, apart from the tables."""
    words = ["sweep", *QUIET, *options, f"--seeds={first_seed}-{first_seed + seeds - 1}", f"--jobs={jobs}"]
    with contextlib.redirect_stdout(sys.stderr):
        if code := cli.main([*words, f"--output={folder}"]):
            sys.exit(code)
    return [folder / str(seed) for seed in range(first_seed, first_seed + seeds)]


def train_all(settings: dict[Path, tuple[str, int]], extra: list[str], jobs: int) -> dict[Path, list[Path]]:
    """From each folder's options and number of seeds to the runs in it."""
    return {folder: sweep(folder, [*own.split(), *extra], seeds, jobs) for folder, (own, seeds) in settings.items()}


def read(run: Path) -> np.ndarray:
    return np.genfromtxt(run / "metrics.csv", delimiter=",", names=True, deletechars="")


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


def with_error(values: np.ndarray) -> str:
    return f"{values.mean():.3g} ± {values.std(ddof=1) / np.sqrt(len(values)):.2g}"


def train(options: list[str]) -> None:
    """Train one run in this process."""
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(["fit", *QUIET, *options]):
            raise RuntimeError(f"This failed: fit {shlex.join(options)}")
