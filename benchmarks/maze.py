"""A task with a rare reward and real-valued observations and actions, which `overlays/explore` was not tuned on."""

import gymnasium as gym
import numpy as np

PLAN = (
    "#######",
    "#S....#",
    "#####.#",
    "#.....#",
    "#.#####",
    "#....G#",
    "#######",
)
SPEED, LONGEST = 0.25, 150  # in cells for each step, and in steps


class Maze(gym.Env):
    """A point sees its position and chooses its velocity. It earns 1 for reaching G from S, and nothing else."""

    observation_space = gym.spaces.Box(0, len(PLAN), (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(1.25, 1.75, 2).tolist(), 0
        return np.float32(self.position), {}

    def step(self, action):
        for axis, velocity in enumerate(action.tolist()):  # one axis at a time, so that it slides along a wall
            moved = self.position.copy()
            moved[axis] += SPEED * velocity
            if cell(moved) != "#":
                self.position = moved
        self.steps += 1
        arrived = cell(self.position) == "G"
        return np.float32(self.position), float(arrived), arrived, self.steps >= LONGEST, {}


def cell(position):
    return PLAN[int(position[0])][int(position[1])]
