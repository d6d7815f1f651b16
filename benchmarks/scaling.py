"""How an epoch's time and peak memory grow with ten times the envs, or ten times the rollout length, on Pong.

python benchmarks/scaling.py [options for fit, such as --config overlays/lstm]
"""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SIZES = [(4, 128), (40, 128), (4, 1280)]  # envs, rollout steps
TOTAL_STEPS = 20_480  # the same for each size, so that all are timed for about as long
ROUNDS = 3
BYTES_PER_STEP = 4 * 84 * 84
# Minibatches of a fixed size, so that their activations do not hide the rollout.
OPTIONS = (
    "--config=pong --data.vectorization=sync --data.passes=1 --data.minibatch_size=128 "
    f"--data.total_steps={TOTAL_STEPS} --trainer.accelerator=cpu "
    "--evaluation.episodes=0 --wandb.mode=disabled --trainer.enable_checkpointing=false"
)


def measure(envs: int, steps: int) -> tuple[float, float]:
    """The mean seconds of an epoch after the first, and the process's peak MiB."""
    with tempfile.TemporaryDirectory() as folder:
        options = [*OPTIONS.split(), *sys.argv[1:], f"--data.num_envs={envs}", f"--data.rollout_steps={steps}"]
        command = [sys.executable, "-m", "lit_ppo", "fit", *options, f"--run_dir={folder}"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("The run failed.")
        with Path(folder, "metrics.csv").open() as file:
            seconds = [float(row["time/seconds"]) for row in csv.DictReader(file)]
    return (seconds[-1] - seconds[0]) / (len(seconds) - 1), usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def main() -> None:
    rounds = [[measure(*size) for size in SIZES] for _ in range(ROUNDS)]
    results = np.median(rounds, axis=0)
    for (envs, steps), (seconds, peak) in zip(SIZES, results, strict=True):
        print(
            f"{envs} envs x {steps} steps: {seconds:.2f} s an epoch ({seconds / results[0][0]:.1f}x), "
            f"peak {peak:.0f} MiB ({peak / results[0][1]:.2f}x), "
            f"of which the rollout's images are {envs * steps * BYTES_PER_STEP / 2**20:.0f} MiB"
        )


if __name__ == "__main__":
    main()
