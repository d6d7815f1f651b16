"""The tables of docs/exploration.md and docs/self-imitation.md.

python benchmarks/sil.py                  # all of them, which takes hours
python benchmarks/sil.py parts safety     # some of them

Runs are kept in --folder, so it can be stopped and started again. Other options go to every `fit`.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import CLASSIC, parser_of, read, train, train_all, with_error
from pytorch_lightning import Callback

from lit_ppo import cli

RETURN, WINDOW = "episode/return", 100  # the return is a mean over so many episodes


class Task(NamedTuple):
    options: str
    target: float | None = None  # a run stops on reaching it, and its figure is then the steps that it took
    seeds: int = 5


SIL, EXPLORE = "--config overlays/sil", "--config overlays/explore"
NO_REPLAY, NO_BONUS = "--data.replay null", "--model.signals.count null"
RANKED = "--data.replay.admit ranked --data.replay.capacity 10000"
DOORKEY = "--data.env MiniGrid-DoorKey-8x8-v0"
SLIPPERY = "--config frozenlake --data.env_kwargs.is_slippery true --data.total_steps 198656"
DELAYED = (
    "--data.wrappers+ lit_ppo.envs.wrappers.DelayReward --data.total_steps 61440 --data.rollout_steps 256 "
    "--data.passes 4 --data.num_minibatches 8"
)
# The runs whose last policies play the demonstrations. The poor one is stopped while it still wanders.
TEACHERS = {"good": "--trainer.max_epochs 60", "poor": "--trainer.max_epochs 14"}

# Each table has a row for each task, and a column for each arm.
TABLES = {
    "presets": (
        {
            "multiroom": Task("--config multiroom", 0.75),
            "multiroom_large": Task("--config multiroom_large", 0.6),
            "keycorridor": Task("--config keycorridor", 0.9),
        },
        {"preset": ""},
    ),
    "parts": (
        {
            "multiroom": Task("--config multiroom --data.total_steps 199680", 0.75),
            "frozenlake": Task(f"--config frozenlake {SIL} --model.signals.count.power 0", 0.9),
        },
        {
            "ppo": f"{NO_BONUS} {NO_REPLAY}",
            "sil": NO_BONUS,
            "bonus": NO_REPLAY,
            "ranking": f"{NO_BONUS} {RANKED}",
            "preset": "",
            "all": RANKED,
        },
    ),
    "untuned": (
        {
            "mountaincar": Task("--data.env MountainCar-v0"),
            "doorkey": Task(f"{DOORKEY} --data.total_steps 199680", 0.9),
            "maze": Task("--data.env sparse_envs.Maze --data.total_steps 199680", 0.9),
            "swingup": Task("--data.env sparse_envs.SwingUp", 0.9),
        },
        {"ppo": "", "explore": EXPLORE},
    ),
    "safety": (
        {
            "cartpole": Task("--config cartpole", seeds=10),
            "pendulum": Task("--config pendulum", seeds=10),
            "lake": Task(SLIPPERY, seeds=10),
        },
        {"ppo": "", "sil": SIL, "explore": EXPLORE},
    ),
    "demonstrations": (
        {"doorkey_8x8": Task("--config doorkey_8x8 --data.total_steps 199680", 0.9)},
        {"ppo": "", "sil": SIL, **{name: f"{SIL} --data.demonstrations {{folder}}/{name}/demos" for name in TEACHERS}},
    ),
    "delayed": (
        {"swimmer": Task(f"--data.env Swimmer-v5 {DELAYED}"), "walker": Task(f"--data.env Walker2d-v5 {DELAYED}")},
        {"ppo": "", "sil": "--data.replay.admit all --model.sil.max_nlogp 100"},
    ),
}


def has_reached(row, target: float):
    """The first episodes to end are the lucky ones, so the steps must also be enough to have filled the window."""
    return (row[RETURN] >= target) & (row["env_steps"] >= WINDOW * row["episode/length"])


class StopAt(Callback):
    def __init__(self, target: float) -> None:
        self.target = target

    def on_train_epoch_end(self, trainer, module) -> None:
        if RETURN in trainer.callback_metrics and has_reached(trainer.callback_metrics, self.target):
            trainer.should_stop = True


def options(task: Task, arm: str, folder: Path) -> str:
    stop = f"--trainer.callbacks+ sil.StopAt --trainer.callbacks.target {task.target}" if task.target else ""
    return f"{CLASSIC} {task.options} {arm.format(folder=folder)} {stop}"


def record_demonstrations(folder: Path, extra: list[str]) -> None:
    for name, own in TEACHERS.items():
        if not (demos := folder / name / "demos").exists():
            run = folder / name / "teacher"
            train([*f"{CLASSIC} {DOORKEY} {EXPLORE} {own} --seed_everything 100".split(), *extra, f"--run_dir={run}"])
            test = ["test", f"--ckpt_path={run}/checkpoints/last.ckpt", "--deterministic=false", "--trust"]
            if cli.main([*test, "--episodes=5", f"--record={demos}"]):
                raise RuntimeError(f"Recording {demos} failed.")


def cell(runs: list[np.ndarray], target: float | None) -> str:
    """Give the last return with its standard error, or the median and the range of the steps to the target."""
    last = np.array([run[RETURN][-1] for run in runs])
    if target is None:
        return with_error(last)
    steps = np.sort([min(run["env_steps"][has_reached(run, target)], default=np.inf) for run in runs])
    if np.isinf(steps[0]):
        return f"none, ends at {with_error(last)}"
    low, median, high = (f"{own / 1000:.0f}k" if own < np.inf else "never" for own in steps[[0, len(steps) // 2, -1]])
    return f"{median} ({low} to {high}), {np.isfinite(steps).sum()} of {len(steps)}"


def table(name: str, folder: Path, extra: list[str], jobs: int) -> str:
    tasks, arms = TABLES[name]
    if name == "demonstrations":
        record_demonstrations(folder, extra)
    settings = {
        folder / task / arm: (options(tasks[task], arms[arm], folder), tasks[task].seeds)
        for task in tasks
        for arm in arms
    }
    runs = train_all(settings, extra, jobs)
    lines = [[name, *arms], ["---"] * (1 + len(arms))]
    for task, (_, target, _) in tasks.items():
        lines.append([task, *(cell([read(run) for run in runs[folder / task / arm]], target) for arm in arms)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def epoch_times(folder: Path, extra: list[str], jobs: int) -> str:
    """A small network and a replay that fills at once make the overlay's share of the time large."""
    task = "--config doorkey_8x8 --data.env MiniGrid-DoorKey-5x5-v0 --data.total_steps 122880"
    runs = train_all({folder / "ppo": (task, 1), folder / "explore": (f"{task} {EXPLORE}", 1)}, extra, jobs)
    plain, explore = (np.diff(read(run)["time/seconds"]) for (run,) in runs.values())
    early, late = (np.median(explore[own]) / np.median(plain[own]) for own in (slice(2, 6), slice(29, 60)))
    return f"An epoch with the overlay takes {early:.2f} times as long at first, and {late:.2f} at ten times the steps."


def main() -> None:
    arguments, fit_options = parser_of(__doc__, "runs/sil", [*TABLES, "time"]).parse_known_args()
    for name in arguments.names:
        where = (arguments.folder / name, fit_options, arguments.jobs)
        print(epoch_times(*where) if name == "time" else table(name, *where), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
