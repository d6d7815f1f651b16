"""Your own env. Copy this file to your folder, and name the class:

python -m lit_ppo doctor --data.env own_env.Reach
python -m lit_ppo fit --data.env own_env.Reach --data.total_steps 30000
"""

import gymnasium as gym
import numpy as np


class Reach(gym.Env):
    """Steer a dot to a target. Each step loses the distance that is left."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, speed=0.1, max_steps=40, render_mode=None):  # from data.env_kwargs
        self.speed, self.max_steps, self.render_mode = speed, max_steps, render_mode
        self.observation_space = gym.spaces.Box(-1, 1, (4,))
        self.action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # With all randomness from np_random, seeds repeat and a resume is exact.
        self.dot, self.target = self.np_random.uniform(-0.9, 0.9, (2, 2))
        self.steps = 0
        return self.observation(), {}

    def step(self, action):
        self.dot = np.clip(self.dot + self.speed * action, -1, 1)
        self.steps += 1
        distance = float(np.linalg.norm(self.target - self.dot))
        # `terminated` is for an end that the task has, and `truncated` for a time limit.
        terminated, truncated = distance < 0.1, self.steps >= self.max_steps
        return self.observation(), -distance, terminated, truncated, {}

    def observation(self):
        return np.concatenate([self.dot, self.target], dtype=np.float32)

    def render(self):
        """Only videos need it."""
        frame = np.full((400, 400, 3), 255, np.uint8)
        y, x = np.mgrid[1:-1:400j, -1:1:400j]
        for (cx, cy), radius, color in ((self.target, 0.1, (0, 158, 115)), (self.dot, 0.05, (0, 114, 178))):
            frame[np.hypot(x - cx, y - cy) < radius] = color
        return frame
