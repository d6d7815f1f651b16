"""Ours and the installed rsl_rl, with the same networks and updates, on the same env and steps.

python benchmarks/robot.py joints    # five seeds each on examples/own_simulator.py
python benchmarks/robot.py go1       # one seed each, for 40 minutes each; also draws docs/go1.png

A score is the mean return of greedy episodes after training, played by the same loop for both. Runs are kept in
--folder, and finished ones are not trained again.
"""

import contextlib
import json
import math
import multiprocessing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from common import FIRST_SEED, parser_of, read, sweep, with_error
from matplotlib.figure import Figure
from rsl_rl_peer import JointsForRslRl, PoolForRslRl, make_runner

from lit_ppo import Step, load_agent

GO1, TRACKING, TEST_SEED = "Go1JoystickFlatTerrain-v1", "reward_tracking_lin_vel", 10**6


class Task(NamedTuple):
    seeds: int
    envs: int
    epochs: int
    ours: str
    theirs: dict
    names: dict  # our name for each of rsl_rl's groups


TASKS = {
    "joints": Task(5, 256, 80, "--config overlays/robot --data.env own_simulator.Joints", {}, {"policy": "policy"}),
    "go1": Task(
        1,
        128,
        2000,
        "--config go1 --data.env_kwargs.num_threads 1",
        {
            "gamma": 0.98,
            "desired_kl": 0.04,
            "entropy_coef": 0.015,
            "use_clipped_value_loss": False,
            "std": math.exp(-1.3),
        },
        {"policy": "state"},
    ),
}


def make_env(task: str, num_envs: int, seed: int):
    torch.manual_seed(seed)
    return PoolForRslRl(GO1, num_envs, seed, num_threads=1) if task == "go1" else JointsForRslRl(num_envs)


@torch.inference_mode()
def score(task: str, act) -> dict[str, float]:
    """Return the mean return of each env's first episode, and the mean of each logged number over the steps."""
    env, logs = make_env(task, 32 if task == "go1" else 1000, TEST_SEED), []
    obs, returns, running = env.get_observations(), torch.zeros(env.num_envs), torch.ones(env.num_envs, dtype=bool)
    while running.any():
        obs, reward, dones, extras = env.step(act(obs))
        returns, running = returns + reward * running, running & ~dones
        logs.append({key: float(torch.as_tensor(value).mean()) for key, value in extras["log"].items()})
    return {"return": returns.mean().item()} | {key: fmean(own[key] for own in logs) for key in logs[0]}


def train_ours(task: str, root: Path, jobs: int) -> None:
    own = TASKS[task]
    sizes = f"--data.num_envs {own.envs} --data.total_steps {own.envs * 24 * own.epochs} --trainer.accelerator cpu"
    sweep(root / task / "ours", f"{own.ours} {sizes}".split(), own.seeds, jobs)


def ours(task: str, seed: int, folder: Path) -> dict:
    """Score a run that `train_ours` has left."""
    own = TASKS[task]
    policy, rows = load_agent(folder / "checkpoints" / "last.ckpt").policy, read(folder)

    def act(obs) -> torch.Tensor:
        flags = torch.ones(len(obs), dtype=bool)
        return policy.act(Step({name: obs[group] for group, name in own.names.items()}, flags, flags), None)[0][
            "action"
        ]

    curves = {"return": "episode/return"} | ({TRACKING: f"env/{TRACKING}"} if task == "go1" else {})
    return {"score": score(task, act), "curves": {name: rows[column].tolist() for name, column in curves.items()}}


def rsl_rl(task: str, seed: int, folder: Path) -> dict:
    own, curves = TASKS[task], {"return": []} | ({TRACKING: []} if task == "go1" else {})

    def record(runner, *_) -> None:
        if task == "go1":
            curves[TRACKING].append(fmean(log[TRACKING] for log in runner.logger.ep_extras))
        recent = runner.logger.step_buffers["Training/mean_reward"]  # up to the iteration before
        curves["return"].append(fmean(recent) if recent else math.nan)

    with contextlib.redirect_stdout(None):
        runner = make_runner(make_env(task, own.envs, seed), folder, **own.theirs)
        runner.iteration_callbacks.append(record)
        runner.learn(own.epochs, init_at_random_ep_len=True)
    return {"score": score(task, runner.get_inference_policy()), "curves": curves}


def result(task: str, root: Path, library, seed: int) -> dict:
    torch.set_num_threads(1)
    path = root / task / library.__name__ / f"{seed}.json"
    if not path.exists():
        path.write_text(json.dumps(library(task, seed, path.with_suffix(""))))
    return json.loads(path.read_text())


def draw(results: dict[str, list[dict]]) -> Figure:
    figure, task = Figure(figsize=(8, 2.8), layout="constrained"), TASKS["go1"]
    labels = {"return": "return of training episodes", TRACKING: "reward for tracking the velocity"}
    for plot, (name, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for library, (run, *_) in results.items():
            plot.plot(np.arange(1, task.epochs + 1) * task.envs * 24 / 1e6, run["curves"][name], label=library, lw=1)
        plot.set(xlabel="env steps, millions", ylabel=label)
    figure.axes[0].legend()
    return figure


def main() -> None:
    parser = parser_of(__doc__, "runs/robot")
    parser.add_argument("task", choices=TASKS)
    arguments = parser.parse_args()
    train_ours(arguments.task, arguments.folder, arguments.jobs)
    seeds = range(FIRST_SEED, FIRST_SEED + TASKS[arguments.task].seeds)
    runs = [(library, seed) for library in (ours, rsl_rl) for seed in seeds]
    with multiprocessing.Pool(arguments.jobs, maxtasksperchild=1) as pool:
        found = pool.starmap(partial(result, arguments.task, arguments.folder), runs, chunksize=1)
    results = {"lit_ppo": found[: len(seeds)], "rsl_rl": found[len(seeds) :]}
    for library, own in results.items():
        for name in filter(own[0]["score"].__contains__, ("return", TRACKING)):
            values = np.array([run["score"][name] for run in own])
            print(f"{library}, {name}: {with_error(values) if len(values) > 1 else ''} {values.round(2).tolist()}")
    if arguments.task == "go1":
        draw(results).savefig(Path(__file__).parents[1] / "docs" / "go1.png", dpi=110)


if __name__ == "__main__":
    main()
