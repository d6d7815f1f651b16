"""Tasks with a cost, trained with a limit and without. Two have a known optimum.

python benchmarks/costs.py   # the table in docs/cost-limits.md

Runs are kept in --folder, so it can be stopped and started again. Other options go to every `fit`.
"""

from pathlib import Path
from statistics import fmean

import gymnasium as gym
import numpy as np
from common import CLASSIC, parser_of, train_all

from lit_ppo.envs.make import EnvMaker
from lit_ppo.networks.policy import Rules
from lit_ppo.rollout.evaluation import Referee, score_episodes
from lit_ppo.runs.loading import load_policy
from lit_ppo.support.seeding import test_seeds

SEEDS, EPISODES, LENGTH = 3, 1000, 20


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


# Options, the limit, and the best return within it.
TASKS = {
    "Offers": (f"{CLASSIC} --data.env costs.Offers", 7.5, 27.5),
    "Effort": (f"{CLASSIC} --data.env costs.Effort", 6, 30),
    "safe_cartpole": ("--config safe_cartpole", 20, None),
}


def score(run: Path, deterministic: bool) -> tuple[float, float]:
    policy, checkpoint = load_policy(run / "checkpoints" / "last.ckpt")
    data = checkpoint["datamodule_hyper_parameters"]
    maker = EnvMaker(data["env"], data["env_kwargs"], data["wrappers"])
    referee = Referee(policy, Rules(deterministic, max_steps=1000))
    scores = score_episodes(referee, maker.vector(100), test_seeds(0, EPISODES))
    return tuple(fmean(score.stats[key] for score in scores) for key in ("return", "cost"))


def main() -> None:
    arguments, extra = parser_of(__doc__, "runs/costs").parse_known_args()
    settings = {}
    for task, (options, limit, _) in TASKS.items():
        limited = f"{options} --config overlays/lagrangian --model.lagrangian.cost_limit {limit}"
        settings[arguments.folder / task / "limited"] = (limited, SEEDS)
        settings[arguments.folder / task / "free"] = (f"{options} --model.lagrangian null", SEEDS)
    runs = train_all(settings, extra, arguments.jobs)

    print("| Task | Limit | Optimum | Policy | Cost, by seed | Return, by seed |\n" + "|---" * 6 + "|")
    rows = {"Limited": ("limited", False), "Limited, acting greedily": ("limited", True), "No limit": ("free", False)}
    for task, (_, limit, optimum) in TASKS.items():
        for name, (arm, deterministic) in rows.items():
            returns, costs = zip(
                *(score(run, deterministic) for run in runs[arguments.folder / task / arm]), strict=True
            )
            cells = (", ".join(f"{value:.3g}" for value in values) for values in (costs, returns))
            print(f"| `{task}` | {limit} | {optimum or 'unknown'} | {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
