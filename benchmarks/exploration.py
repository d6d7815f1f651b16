"""Count the steps until sparse tasks are solved, with each part of exploration and without."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from parts.table import main, size, steps_text
from parts.training import CLASSIC, Bench, read, record
from pytorch_lightning import Callback, LightningModule, Trainer

RETURN, WINDOW = "episode/return", 100  # the return is a mean over so many episodes

SIL, EXPLORE = "--config overlays/sil", "--config overlays/explore"
NO_REPLAY, NO_BONUS = "--data.replay null", "--model.signals.count null"
SHORT = "--data.total_steps 199680"
DOORKEY = f"{CLASSIC} --data.env MiniGrid-DoorKey-8x8-v0"
LAKE = f"--config frozenlake {SIL} --model.signals.count.power 0"


class Task(NamedTuple):
    target: float  # a run stops on reaching this return
    both: str  # the options with a bonus and self-imitation
    plain: str | None = None
    has_parts: bool = False  # whether to try each part alone


def untuned(options: str) -> Task:
    return Task(0.9, f"{CLASSIC} {options} {EXPLORE}", f"{CLASSIC} {options}")


TASKS = {
    "multiroom": Task(0.75, "--config multiroom", f"--config multiroom {SHORT} {NO_BONUS} {NO_REPLAY}", True),
    "multiroom_large": Task(0.6, "--config multiroom_large"),
    "keycorridor": Task(0.9, "--config keycorridor"),
    "frozenlake": Task(0.9, LAKE, "--config frozenlake", True),
    "doorkey_8x8": untuned(f"{DOORKEY} {SHORT}"),
    "maze": untuned(f"--data.env parts.sparse_envs.Maze {SHORT}"),
    "swingup": untuned("--data.env parts.sparse_envs.SwingUp"),
}
# The epochs of the runs that play the demonstrations. The poor one is stopped while it still wanders.
TEACHERS = {"good_demonstrations": 60, "poor_demonstrations": 14}


def has_reached(row: Mapping | np.ndarray, target: float) -> np.ndarray:
    """The first episodes to end are the lucky ones, so the steps must also be enough to have filled the window."""
    return (row[RETURN] >= target) & (row["env_steps"] >= WINDOW * row["episode/length"])


class StopAt(Callback):
    def __init__(self, target: float) -> None:
        self.target = target

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if RETURN in trainer.callback_metrics and has_reached(trainer.callback_metrics, self.target):
            trainer.should_stop = True


def steps_to(target: float, runs: list[Path]) -> str:
    """Return the median over the seeds, with their range."""
    steps = sorted(min(rows["env_steps"][has_reached(rows, target)], default=np.inf) for rows in map(read, runs))
    fastest, median, slowest = (
        steps_text(own) if own < np.inf else "never" for own in (steps[0], steps[len(steps) // 2], steps[-1])
    )
    return fastest if fastest == "never" else f"{median} ({fastest} to {slowest})"


def with_demonstrations(name: str, bench: Bench) -> dict[str, str]:
    (teacher,) = bench.train(f"{DOORKEY} {EXPLORE} --trainer.max_epochs {TEACHERS[name]}", range(100, 101), "teacher")
    record(teacher, 5, demos := bench.folder / "demos", "--deterministic false")
    plain = f"--config doorkey_8x8 {SHORT}"
    return {"plain": plain, "sil": f"{plain} {SIL} --data.demonstrations {shlex.quote(str(demos))}"}


def settings_of(task: Task) -> dict[str, str | None]:
    parts = {"sil": f"{task.both} {NO_BONUS}", "bonus": f"{task.both} {NO_REPLAY}"}
    return {"plain": task.plain, "both": task.both} | (parts if task.has_parts else {})


def measure(name: str, bench: Bench) -> list[str]:
    target = 0.9 if name in TEACHERS else TASKS[name].target
    settings = with_demonstrations(name, bench) if name in TEACHERS else settings_of(TASKS[name])
    stop = f"--trainer.callbacks+ exploration.StopAt --trainer.callbacks.target {target}"
    runs = {key: bench.train(f"{options} {stop}", name=key) for key, options in settings.items() if options}
    _, seeds = size(next(iter(runs.values())))
    cells = (steps_to(target, runs[key]) if key in runs else "" for key in ("plain", "sil", "bonus", "both"))
    return [str(target), seeds, *cells]


if __name__ == "__main__":
    header = ["Task", "Return", "Seeds", "PPO", "Self-imitation", "The bonus", "Both"]
    main(__file__, header, [*TASKS, *TEACHERS], measure)
