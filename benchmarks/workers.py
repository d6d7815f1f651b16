"""How much faster workers collect than `sync` does, on an env that is busy for a millisecond a step.

python benchmarks/workers.py    # on an idle machine
"""

import argparse
import time
from statistics import median

import gymnasium as gym
import torch

from lit_ppo import PPO, Roller, RolloutDataModule

TURNS, STEPS = 9, 64


class Busy(gym.Wrapper):
    def step(self, action):
        until = time.process_time() + 1e-3
        while time.process_time() < until:
            pass
        return self.env.step(action)


def make_roller(**settings) -> Roller:
    data, model = RolloutDataModule("CartPole-v1", wrappers=[Busy], **settings), PPO()
    envs = data.open_envs()
    model.build(data.spec)
    return Roller(envs, model.make_actor(torch.Generator()), seed=0)


def seconds(roller: Roller) -> float:
    started = time.perf_counter()
    roller.roll(STEPS)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--envs", type=int, default=16)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 16])
    options = parser.parse_args()
    torch.set_num_threads(1)
    in_turn = make_roller(num_envs=options.envs)
    for workers in options.workers:
        shared = make_roller(num_envs=options.envs, vectorization="async", num_workers=workers)
        ratios = [seconds(in_turn) / seconds(shared) for _ in range(TURNS)]
        print(f"{workers} workers: {median(ratios):.2f} times sync ({min(ratios):.2f} to {max(ratios):.2f})")
        shared.envs.close()
