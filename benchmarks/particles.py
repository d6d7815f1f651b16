"""What the scripted players of the multi-agent particle envs have in common."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from pettingzoo import ParallelEnv

from lit_ppo.support.seeding import test_seeds

DIRECTIONS = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])  # in which each action pushes
Policy = Callable[[dict], dict]  # from all agents' observations to their actions


def mean_returns(env: ParallelEnv, policy: Policy, seed: int, episodes: int) -> dict[str, float]:
    """Return each agent's mean return, on the episodes that `lit_ppo test --seed` plays."""
    totals = defaultdict(float)
    for episode_seed in test_seeds(seed, episodes):
        observations, _ = env.reset(seed=episode_seed)
        while env.agents:
            observations, rewards, *_ = env.step(policy(observations))
            for name, reward in rewards.items():
                totals[name] += reward
    return {name: total / episodes for name, total in totals.items()}
