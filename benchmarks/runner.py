"""Many short runs of the `fit` command, side by side. Finished ones are skipped, and stopped ones go on."""

import contextlib
import io
import multiprocessing
import shlex
from pathlib import Path

import numpy as np

import lit_ppo.cli.fit  # noqa: F401 (once, rather than in each forked worker)
from lit_ppo import cli

FIRST_SEED = 1  # presets and overlays were tuned on seeds from 100 up


def train_all(settings: dict[Path, tuple[str, int]], extra: list[str], jobs: int) -> dict[Path, list[Path]]:
    """From each folder's options and number of seeds to the runs in it."""
    runs, commands = {}, []
    for folder, (options, seeds) in settings.items():
        runs[folder] = [folder / str(seed) for seed in range(FIRST_SEED, FIRST_SEED + seeds)]
        for run in runs[folder]:
            commands.append([*options.split(), *extra, f"--seed_everything={run.name}", f"--run_dir={run}"])
    with multiprocessing.Pool(jobs, maxtasksperchild=1) as pool:
        pool.map(train, commands, chunksize=1)
    return runs


def read(run: Path) -> np.ndarray:
    return np.genfromtxt(run / "metrics.csv", delimiter=",", names=True, deletechars="")


def with_error(values: np.ndarray) -> str:
    return f"{values.mean():.3g} ± {values.std(ddof=1) / np.sqrt(len(values)):.2g}"


def train(options: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(["fit", "--evaluation.episodes=0", "--wandb.mode=disabled", *options]):
            raise RuntimeError(f"This failed: fit {shlex.join(options)}")
