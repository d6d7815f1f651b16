"""How an epoch's time and memory grow with the number of agents. Use an idle machine.

python benchmarks/agents.py [--agents 10 30 100] [--methods ippo mappo happo] [--state]

Each agent sees 16 numbers. Without `--state` the env has no `state()`, so a central critic sees all agents'
observations. With it, the state has 16 numbers however many agents there are.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from pytorch_lightning import Callback, Trainer

from lit_ppo import PPO, RolloutDataModule

SIZES = {"num_envs": 4, "rollout_steps": 64, "passes": 4, "num_minibatches": 4}
EPOCHS = 4  # the first is not timed
WIDTH, LENGTH = 16, 25


class Crowd(ParallelEnv):
    """Costs almost nothing, so that the time is the trainer's."""

    def __init__(self, agents: int, has_state: bool) -> None:
        self.metadata = {}
        self.possible_agents, self.has_state = [f"agent_{index}" for index in range(agents)], has_state

    def observation_space(self, agent):
        return Box(-1, 1, (WIDTH,))

    def action_space(self, agent):
        return Discrete(5)

    def state(self):
        return self.seen[0] if self.has_state else super().state()

    def reset(self, seed=None, options=None):
        self.rng, self.steps, self.agents = np.random.default_rng(seed), 0, self.possible_agents
        return self.observe(), {}

    def step(self, actions):
        self.steps += 1
        self.agents = self.agents if self.steps < LENGTH else []
        rewards = {agent: float(action == 0) for agent, action in actions.items()}
        return self.observe(), rewards, dict.fromkeys(actions, False), dict.fromkeys(actions, not self.agents), {}

    def observe(self):
        self.seen = self.rng.random((len(self.possible_agents), WIDTH), np.float32)
        return dict(zip(self.possible_agents, self.seen, strict=True))


class Clock(Callback):
    def __init__(self) -> None:
        self.ends = []

    def on_train_epoch_end(self, trainer, module) -> None:
        self.ends.append(time.process_time())


def measure(method: str, agents: int, has_state: bool) -> tuple[float, float, int]:
    """Return an epoch's seconds, the MiB that training adds to the peak, and the inputs that an env step gives."""
    torch.set_num_threads(1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=(clock := Clock()), **quiet)
    data = RolloutDataModule(lambda: Crowd(agents, has_state), multi_agent={"method": method}, **SIZES)
    trainer.fit(model := PPO(), datamodule=data)
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    streams = data.spec.streams
    inputs = sum(own.observation_size * streams[team][1] for team, own in model.policy.actor_critics.items())
    return min(np.diff(clock.ends)), added, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", type=int, nargs="+", default=[10, 30, 100])
    parser.add_argument("--methods", nargs="+", default=["ippo", "mappo", "happo"])
    parser.add_argument("--state", action="store_true")
    arguments = parser.parse_args()
    print("| Method | Agents | Inputs a step | Seconds an epoch | Added MiB |\n|---|---|---|---|---|")
    for method in arguments.methods:
        for agents in arguments.agents:
            with ProcessPoolExecutor(1, get_context("fork")) as own_process:  # so that each has its own peak
                seconds, added, inputs = own_process.submit(measure, method, agents, arguments.state).result()
            print(f"| {method} | {agents} | {inputs:,} | {seconds:.2f} | {added:.0f} |", flush=True)


if __name__ == "__main__":
    main()
