"""Each preset and command, timed from its start to its end, beside another checkout. Use an idle Linux machine.

python benchmarks/commands.py --other OTHER/.venv/bin/python
python benchmarks/commands.py cartpole tune --other OTHER/.venv/bin/python    # a part

The two run at the same time, each on one core, so that the machine's drift hits both. Evaluation is as by default, and
its share is of the time from the first epoch's start to the last one's end. A run here is short, so that share is
larger than in a whole run of the preset.
"""

import argparse
import csv
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import yaml

PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "configs").glob("*.yaml"))}
# About 8 s of eager training each, on one core. A preset that is not here gets `OTHER_EPOCHS`.
EPOCHS = {
    "acrobot": 20,
    "ant": 10,
    "cartpole": 150,
    "cartpole_memory": 25,
    "connect_four": 5,
    "doorkey": 30,
    "doorkey_8x8": 25,
    "frozenlake": 70,
    "go1": 5,
    "halfcheetah": 16,
    "hopper": 15,
    "keycorridor": 17,
    "kuhn": 12,
    "lunarlander": 25,
    "multiroom": 23,
    "multiroom_large": 22,
    "pendulum": 43,
    "pong": 2,
    "repeat_previous": 11,
    "safe_cartpole": 44,
    "speaker_listener": 8,
    "spread": 7,
    "tag": 7,
    "taxi": 52,
    "tictactoe": 12,
    "walker2d": 17,
}
OTHER_EPOCHS = 10
QUIET = "--wandb.mode disabled --seed_everything 1"
CHECKPOINT = "cartpole/checkpoints/last.ckpt"
ACTS = 20_000
ACT = f"""
import time, gymnasium, lit_ppo
agent = lit_ppo.load_agent("{CHECKPOINT}")
observation, info = gymnasium.make("CartPole-v1").reset(seed=0)
started = time.perf_counter()
for _ in range({ACTS}):
    agent.act(observation, info)
print("seconds:", time.perf_counter() - started)
"""
SEARCH = "--data.total_steps 4096 --trials 2 --finalists 1 --fresh_seeds 2 --output search"
# What each does, and Python's arguments.
COMMANDS = {
    "test": ("100 episodes", f"-m lit_ppo test --ckpt_path {CHECKPOINT}".split()),
    "tune": ("6 runs of 4,096 steps", f"-m lit_ppo tune --config cartpole {QUIET} {SEARCH}".split()),
    "doctor": ("CartPole", ["-m", "lit_ppo", "doctor", "--config", "cartpole"]),
    "agent.act": (f"{ACTS:,} calls, without the start", ["-c", ACT]),
}
NEED_A_CHECKPOINT = {"test", "agent.act"}


class Side(NamedTuple):
    python: str
    core: int
    folder: Path


class Timing(NamedTuple):
    seconds: float
    code: int
    output: str


def fit_command(preset: str, scale: float) -> tuple[str, list[str]]:
    data = yaml.safe_load(PRESETS[preset].read_text())["data"]
    epochs = max(round(scale * EPOCHS.get(preset, OTHER_EPOCHS)), 1)
    steps = epochs * data.get("num_envs", 8) * data.get("rollout_steps", 128)
    options = f"--config {preset} --data.total_steps {steps} {QUIET} --run_dir {preset}"
    return f"{steps:,} steps", ["-m", "lit_ppo", "fit", *options.split()]


def run(side: Side, words: list[str]) -> Timing:
    os.sched_setaffinity(0, [side.core])  # of this thread, from which the process inherits it
    variables = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(side.folder / "cache")}
    started = time.perf_counter()
    process = subprocess.run(
        [side.python, *words], cwd=side.folder, env=os.environ | variables, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if timed_itself := re.search(r"^seconds: (.+)", process.stdout, re.MULTILINE):
        seconds = float(timed_itself[1])
    return Timing(seconds, process.returncode, process.stdout + process.stderr)


def run_together(sides: list[Side], words: list[str]) -> list[Timing]:
    with ThreadPoolExecutor(len(sides)) as pool:
        return list(pool.map(lambda side: run(side, words), sides))


def evaluation_share(metrics: Path) -> float:
    """Evaluation has no column, so it is taken to be what its epochs spent beyond the rollout and the updates."""
    evaluating = ended = 0.0
    with metrics.open() as file:
        for row in csv.DictReader(file):
            started = ended
            ended = float(row["time/seconds"])
            if row.get("eval/return"):
                evaluating += ended - started - sum(float(row[f"time/{part}"]) for part in ("env", "acting", "update"))
    return evaluating / ended


def cells(name: str, sides: list[Side], timings: list[Timing]) -> list[str]:
    seconds = [f"{timing.seconds:.2f}" for timing in timings]
    ratio = f"{timings[1].seconds / timings[0].seconds:.2f}" if len(timings) == 2 else ""
    runs = [side.folder / name for side in sides if name in PRESETS]
    return [" / ".join(seconds), ratio, " / ".join(f"{evaluation_share(run / 'metrics.csv'):.0%}" for run in runs)]


def main() -> None:
    names = [*PRESETS, *COMMANDS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=names, help=f"Presets, or {', '.join(COMMANDS)}. By default all.")
    parser.add_argument("--other", metavar="PYTHON", help="The Python in which the other checkout is installed.")
    parser.add_argument("--scale", type=float, default=1, help="Multiplies each preset's steps.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no preset or command is called {unknown.pop()}")
    pythons, cores = [sys.executable], sorted(os.sched_getaffinity(0))
    if arguments.other:
        if (other := shutil.which(arguments.other)) is None:
            parser.error(f"{arguments.other} is not a program")
        if len(cores) < 2:
            parser.error("--other needs two cores")
        pythons.append(str(Path(other).absolute()))

    both = ", this / other" if arguments.other else ""
    print(f"| Command | Work | Seconds{both} | Times as fast | Evaluation{both} |\n{'|---' * 5}|", flush=True)
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        sides = [Side(python, cores[i], Path(tempfile.mkdtemp(dir=folder))) for i, python in enumerate(pythons)]
        for name in (name for name in names if name in arguments.names):
            if name in NEED_A_CHECKPOINT and not (sides[0].folder / CHECKPOINT).exists():
                run_together(sides, fit_command("cartpole", arguments.scale)[1])
            work, words = COMMANDS.get(name) or fit_command(name, arguments.scale)
            timings = run_together(sides, words)
            errors = "\n".join(f"{timing.output[-2000:]}Exit code {timing.code}" for timing in timings if timing.code)
            if missing := re.search(r"needs the (\S+) extra", errors):
                row = [f"skipped: it needs the {missing[1]} extra", "", ""]
            elif errors:
                row = ["failed", "", ""]
                failures.append(f"{name} failed:\n{errors}")
            else:
                row = cells(name, sides, timings)
            print(f"| {' | '.join([name, work, *row])} |", flush=True)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
