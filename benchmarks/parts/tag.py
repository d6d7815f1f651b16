"""Scripted opponents for `tag`. The teams' returns against each other can stay the same while both improve."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from mpe2 import simple_tag_v4

from lit_ppo import load_agent

EPISODES = 100
PREY, ADVERSARY = "agent_0", "adversary_0"
DIRECTIONS = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])  # in which each action pushes
AHEAD = 0.4  # how far a unit of velocity carries an agent that coasts to a stop

Policy = Callable[[dict], dict]  # from all agents' observations to their actions


def chase(seen: np.ndarray) -> int:
    """Push towards the place where the prey would come to a stop."""
    velocity, prey, prey_velocity = seen[:2], seen[12:14], seen[14:16]
    return (DIRECTIONS @ (prey + AHEAD * (prey_velocity - velocity))).argmax()


def flee(seen: np.ndarray) -> int:
    """Push towards the place that is furthest from the nearest adversary, and inside the field."""
    velocity, position, adversaries = seen[:2], seen[2:4], seen[8:14].reshape(3, 2)
    moves = AHEAD * (velocity + 0.4 * DIRECTIONS)
    nearest = np.linalg.norm(adversaries - moves[:, None], axis=-1).min(1)
    outside = (abs(position + moves) - 0.9).clip(min=0).sum(1)
    return (nearest - 10 * outside).argmax()


def scripted(observations: dict) -> dict:
    return {name: (flee if name == PREY else chase)(seen) for name, seen in observations.items()}


def mean_return(agent: str, adversaries: Policy, prey: Policy) -> float:
    env, total = simple_tag_v4.parallel_env(), 0.0
    for seed in range(EPISODES):
        observations, _ = env.reset(seed=seed)
        while env.agents:
            observations, rewards, *_ = env.step(adversaries(observations) | {PREY: prey(observations)[PREY]})
            total += rewards[agent]
    return total / EPISODES


def judge_tag(path: Path) -> dict[str, float]:
    """Return how much more each team earns against the script than the script does in its place."""
    policy = load_agent(path).act
    hunted, fled = mean_return(ADVERSARY, policy, scripted), mean_return(PREY, scripted, policy)
    return {
        "lead as the adversaries": hunted - mean_return(ADVERSARY, scripted, scripted),
        "lead as the prey": fled - mean_return(PREY, scripted, scripted),
    }
