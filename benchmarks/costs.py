"""Train tasks with a cost under a limit, and without one. Two of them have a known optimum."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from parts.table import interval, main, size
from parts.training import Bench, tested

EPISODES, LENGTH = 1000, 20


class Offers(gym.Env):
    """Each step offers 1, 2, 3 or 4. Taking it costs 1. Under a limit of 7.5, the best is to take every 4 and half of
    the 3s, for 5 x 4 + 2.5 x 3 = 27.5."""

    observation_space, action_space = gym.spaces.Box(1, 4, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def step(self, action):
        self.steps += 1
        reward, cost = self.earn(action)
        return self.draw(), reward, False, self.steps == LENGTH, {"cost": cost}

    def draw(self):
        self.offer = self.np_random.integers(1, 5)
        return np.array([self.offer], np.float32)

    def earn(self, action):
        return float(self.offer * action), float(action)


class Effort(Offers):
    """An effort a earns offer x a, and costs a^2. The best is proportional to the offer: a = offer / 5 costs
    20 x 7.5 / 25 = 6, and earns 20 x 7.5 / 5 = 30."""

    action_space = gym.spaces.Box(0, 1, (1,))

    def earn(self, action):
        return float(self.offer * action[0]), float(action[0] ** 2)


# The options, the limit, and the best return within it.
TASKS = {
    "offers": ("--data.env costs.Offers", 7.5, "27.5"),
    "effort": ("--data.env costs.Effort", 6, "30"),
    "safe_cartpole": ("--config safe_cartpole", 20, ""),
}
HEADER = ["Task", "Steps", "Seeds", "Limit", "Cost", "Return", "Optimum", "Greedy cost", "Cost with no limit"]


def means(run: Path, options: str = "") -> dict[str, float]:
    return {"cost": 0.0} | tested(run, EPISODES, options)  # `test` prints no cost if there was none


def measure(name: str, bench: Bench) -> list[str]:
    options, limit, optimum = TASKS[name]
    limited = bench.train(f"{options} --model.lagrangian.cost_limit {limit}", name="limited")
    free = bench.train(f"{options} --model.lagrangian null", name="free")

    sampled = [means(run) for run in limited]
    cost, earned = (interval([own[key] for own in sampled]) for key in ("cost", "return"))
    greedy_cost = interval([means(run, "--deterministic true")["cost"] for run in limited])
    free_cost = interval([means(run, "--deterministic false")["cost"] for run in free])
    return [*size(limited), str(limit), cost, earned, optimum, greedy_cost, free_cost]


if __name__ == "__main__":
    main(__file__, HEADER, TASKS, measure)
