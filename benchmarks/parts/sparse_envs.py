"""Two tasks that pay 1 for a success that chance does not find, and nothing else."""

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
    """A point sees its position and chooses its velocity. It must reach G from S."""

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


class SwingUp(gym.Wrapper):
    """Pendulum with half its torque, which starts hanging down and must be swung to the top."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options={"x_init": 0.1, "y_init": 0.1})
        self.unwrapped.state[0] += np.pi
        angle, speed = self.unwrapped.state
        return np.float32([np.cos(angle), np.sin(angle), speed]), {}

    def step(self, action):
        obs, _, _, truncated, info = super().step(action / 2)
        arrived = bool(obs[0] > 0.95)
        return obs, float(arrived), arrived, truncated, info
