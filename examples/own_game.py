"""A two-player game of your own, trained by self-play until it is played perfectly.

python -m lit_ppo fit --config overlays/self_play --data.env own_game.Nim
"""

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from pettingzoo import AECEnv


class Nim(AECEnv):
    """The players in turn take any number of stones from one heap. Whoever takes the last stone wins."""

    metadata = {"name": "nim", "render_modes": ["ansi"], "perfect_information": True}  # noqa: RUF012

    def __init__(self, heaps=3, stones=4):
        self.possible_agents = ["player_0", "player_1"]
        self.heaps, self.stones = heaps, stones
        self.spaces = MultiDiscrete([stones + 1] * heaps), Discrete(heaps * stones)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)  # all randomness comes from here, so that a resume is exact
        self.left = self.rng.integers(1, self.stones + 1, self.heaps)
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = self._infos()

    def observe(self, agent):
        return self.left.copy()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        heap, taken = divmod(action, self.stones)
        self.left[heap] -= taken + 1
        if not self.left.any():
            self.rewards = {agent: 1 if agent == mover else -1 for agent in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = "player_1" if mover == "player_0" else "player_0"
        self.infos = self._infos()

    def render(self):
        return f"Heaps {self.left.tolist()}. Move {self.stones} x h + n takes n + 1 from heap h, counting from 0."

    def close(self):
        pass

    def _infos(self):
        mask = (np.arange(self.stones) < self.left[:, None]).ravel().astype(np.int8)
        return {agent: {"action_mask": mask} for agent in self.agents}
