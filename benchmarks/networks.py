"""Score the memories and the encoders of sets and graphs, and measure what the memories cost.

python benchmarks/networks.py repeat_previous cue pick two_hops   # three seeds each
python benchmarks/networks.py popgym                              # each memory on four tasks
python benchmarks/networks.py speed window                        # on an idle machine
"""

import argparse
import multiprocessing
import resource
import tempfile
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import popgym  # noqa: F401 (it registers its envs)
import small_tasks
from common import CLASSIC, read, train, train_all

from lit_ppo import RolloutSource, load_agent
from lit_ppo.support.trees import tensors_in

SETS = f"{CLASSIC} --model.network.ordered=false"  # such short runs need its many passes
# Each task's options, the env that scores it, and its episodes.
TASKS = {
    "repeat_previous": ("--config=repeat_previous", lambda: gym.make("popgym-RepeatPreviousMedium-v0"), 50),
    "cue": ("--config=overlays/attention --data.env=small_tasks.Cue", small_tasks.Cue, 200),
    **{
        f"recall_{memory}": (
            f"--config=overlays/{memory} --data.env=small_tasks.Cue --data.env_kwargs.delay=8 --data.total_steps=50000",
            lambda: small_tasks.Cue(delay=8),
            200,
        )
        for memory in ("gru", "lstm")
    },
    "pick": (
        f"{SETS} --data.env=small_tasks.Pick --data.max_items=10 --data.total_steps=30000",
        lambda: small_tasks.Pick(fewest=10, most=10),
        1000,
    ),
    "two_hops": (
        f"{SETS} --data.env=small_tasks.TwoHops --data.max_items=8 --data.total_steps=20000",
        small_tasks.TwoHops,
        1000,
    ),
}
POPGYM = ("RepeatPreviousMedium", "RepeatFirstMedium", "PositionOnlyCartPoleMedium", "NoisyPositionOnlyCartPoleMedium")
SIZES = "--data.num_envs=32 --data.passes=3 --data.num_minibatches=8 --data.total_steps=299008"
MEMORIES = {"mlp": ""} | {
    name: f"--config=overlays/{name} --data.chunk_length=64" for name in ("gru", "lstm", "attention")
}


def greedy_return(run, env, episodes):
    agent, total = load_agent(run / "checkpoints/last.ckpt"), 0.0
    for seed in range(episodes):
        (observation, _), ended = env.reset(seed=seed), False
        agent.reset()
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def on_popgym(task, memory):
    return f"{CLASSIC} --data.env=popgym-{task}-v0 {SIZES} {MEMORIES[memory]}"


class Weighing(RolloutSource):
    """Logs the size of a rollout: its segment, and its steps with their targets and memory."""

    def collect(self, actor, steps):
        segments = super().collect(actor, steps)
        self.bytes = sum(part.nbytes for part in tensors_in(segments))
        return segments

    def select(self, rollouts):
        self.bytes += sum(part.nbytes for part in tensors_in(rollouts))
        return rollouts

    def metrics(self):
        return {"rollout_bytes": self.bytes}


def short_run(options):
    """Return five epochs' rows, and the process's peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        train([*options.split(), "--trainer.max_epochs=5", f"--run_dir={folder}/run"])
        return read(Path(folder, "run")), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def cost(options):
    with multiprocessing.Pool(1) as pool:  # a new process, so that its peak is this run's
        rows, peak = pool.apply(short_run, [options])
    return rows, f"{np.median(rows['time/steps_per_second'][1:]):,.0f} steps a second, a peak of {peak:,.0f} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*TASKS, "popgym", "speed", "window"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("runs/networks"))
    options, extra = parser.parse_known_args()

    if "speed" in options.parts:
        for task, memory in product(POPGYM, MEMORIES):
            print(f"{task}, {memory}: {cost(on_popgym(task, memory))[1]}", flush=True)
        for memory in ("lstm", "attention"):
            print(f"CartPole with overlays/{memory}: {cost(f'{CLASSIC} --config=overlays/{memory}')[1]}")
    if "window" in options.parts:
        for window in (64, 640):
            memory = f'--model.network.memory={{"class_path":"attention","init_args":{{"window":{window}}}}}'
            rows, figures = cost(f"--config=repeat_previous {memory} --data.rollout_source=__main__.Weighing")
            print(f"A window of {window}: a rollout of {rows['rollout_bytes'][-1] / 2**20:.1f} MiB, {figures}")

    settings = {options.output / name: (TASKS[name][0], options.seeds) for name in options.parts if name in TASKS}
    for folder, runs in train_all(settings, extra, options.jobs).items():
        _, make, episodes = TASKS[folder.name]
        print(f"{folder.name}: {', '.join(f'{greedy_return(run, make(), episodes):.3f}' for run in runs)}", flush=True)
    if "popgym" in options.parts:
        pairs = product(POPGYM, MEMORIES)
        settings = {options.output / "-".join(pair): (on_popgym(*pair), options.seeds) for pair in pairs}
        for folder, runs in train_all(settings, extra, options.jobs).items():
            print(f"{folder.name}: {', '.join(format(read(run)['episode/return'][-1], '.2f') for run in runs)}")
