"""A curriculum: the goal moves further away as `episode/success` rises. A resumed run goes on at the same distance.

python -m lit_ppo fit --config curriculum.yaml
"""

import gymnasium as gym
import numpy as np

from lit_ppo import RolloutSource

FURTHEST = 20
MOVES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])


class Homing(gym.Env):
    """Walk home on a grid, in at most twice the steps that it takes. Only arriving pays."""

    observation_space = gym.spaces.Box(-3 * FURTHEST, 3 * FURTHEST, (2,))
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        distance = (options or {}).get("distance", FURTHEST)  # evaluation gives no options, so it plays the hardest
        across = self.np_random.integers(distance + 1)
        self.position = self.np_random.choice([-1, 1], 2) * [across, distance - across]
        self.steps_left = 2 * distance
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position, self.steps_left = self.position + MOVES[action], self.steps_left - 1
        is_home = not self.position.any()
        return self.position.astype(np.float32), float(is_home), is_home, self.steps_left == 0, {"success": is_home}


class Curriculum(RolloutSource):
    """Adds one to the distance after each rollout at which the latest episodes' success rate is above `threshold`."""

    def __init__(self, threshold=0.7):
        super().__init__()
        self.threshold = threshold

    def setup(self):
        self.roller.reset_options = {"distance": 1}  # every reset gets these, and checkpoints hold them

    def update(self, stats):
        """Take in the rollout's statistics. All ranks get the same ones, and so stay at the same distance."""
        options = self.roller.reset_options
        if stats.get("episode/success", 0.0) > self.threshold:
            options["distance"] = min(options["distance"] + 1, FURTHEST)

    def metrics(self):
        return {"curriculum/distance": self.roller.reset_options["distance"]}
