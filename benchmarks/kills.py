"""Kill a run with SIGKILL at random moments, run the same command again each time, and compare with an undisturbed run.
Then upload it to a mock W&B server on this machine, which must have every row once.

python benchmarks/kills.py [--kills 50] [options for fit, such as --config overlays/ddp]
"""

import argparse
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.mock_wandb import connected

# Saving every short epoch, so that many kills land inside a write.
OPTIONS = "--config=cartpole --data.rollout_steps=32 --data.total_steps=150000 --checkpoint.every_seconds=0"


def rows(folder: Path) -> list[dict[str, str]]:
    with (folder / "metrics.csv").open() as file:
        return [{key: cell for key, cell in row.items() if not key.startswith("time/")} for row in csv.DictReader(file)]


def kill_once(command: list[str], folder: Path, rng: random.Random) -> str:
    """Start the command and kill it. Returns what it was doing."""
    # A fifth of the kills land while the folder, W&B and the envs are being readied. The rest wait for training.
    early = rng.random() < 0.2
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout is not None
        for line in process.stdout:
            if line.endswith("left\n") or (early and line.startswith(("Resuming", "Training"))):
                time.sleep(rng.uniform(0, 0.3))
                os.killpg(process.pid, signal.SIGKILL)
                break
    if process.returncode != -signal.SIGKILL:
        sys.exit(f"The run exited with {process.returncode} before it could be killed. Give it more steps.")
    for checkpoint in folder.glob("checkpoints/*.ckpt"):
        torch.load(checkpoint, weights_only=True)
    return "writing a file" if any(folder.rglob("*.partial")) else "starting" if early else "training"


def check_wandb(folder: Path) -> None:
    """Upload the run with each of the manual's commands, to a server of its own, and compare with metrics.csv."""
    with (folder / "metrics.csv").open() as file:
        expected = [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]
    run_id = json.loads((folder / "run.json").read_text())["id"]
    for words in (["wandb", "sync", *folder.glob("wandb/offline-run-*")], ["lit_ppo", "sync", folder]):
        with connected() as server:
            subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True, cwd=folder.parent)
        assert [key[2] for key in server.runs] == [run_id], f"W&B has the runs {list(server.runs)}"
        assert [run.history for run in server.runs.values()] == [expected], f"After {words[0]} sync, W&B's rows differ"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kill_seed", type=int, default=0)
    arguments, fit_options = parser.parse_known_args()
    rng = random.Random(arguments.kill_seed)
    with tempfile.TemporaryDirectory() as root:
        calm, killed = Path(root, "calm"), Path(root, "killed")
        options = [*OPTIONS.split(), *fit_options, "--wandb.mode=offline"]
        fit = [sys.executable, "-m", "lit_ppo", "fit", *options, "--run_dir"]
        subprocess.run([*fit, str(calm)], check=True, stdout=subprocess.DEVNULL)
        moments = Counter(kill_once([*fit, str(killed)], killed, rng) for _ in range(arguments.kills))
        reached = len(rows(killed))
        subprocess.run([*fit, str(killed)], check=True, stdout=subprocess.DEVNULL)

        for name in ("last.ckpt", "best.ckpt"):
            weights = [
                torch.load(run / "checkpoints" / name, weights_only=True)["state_dict"] for run in (calm, killed)
            ]
            torch.testing.assert_close(*weights, rtol=0, atol=0)
        assert rows(calm) == rows(killed), "metrics.csv differs"
        check_wandb(killed)
        print(f"{arguments.kills} kills in the first {reached} of {len(rows(calm))} epochs: {dict(moments)}.")
        print("Weights and metrics equal the undisturbed run's bit for bit, and W&B has one run with every row once.")


if __name__ == "__main__":
    main()
