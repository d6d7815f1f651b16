"""Tiny turn-based PettingZoo envs whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

from tests.toy_envs import rank


class Scripted(AECEnv):
    """Plays one of `games` after another. A game is a list of moves, and a move is (player, rewards, who terminates).

    Whoever is left after the last move is truncated. A player observes its number and the moves made in all games.
    """

    metadata = {"name": "scripted"}  # noqa: RUF012

    def __init__(self, games=(((0, (0, 0), ()), (1, (0, 0), ()), (1, (-1, 1), (0, 1))),)):
        self.games, self.possible_agents = games, [f"player_{i}" for i in range(len(games[0][0][1]))]

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.number, self.clock = (self.number + 1, self.clock) if hasattr(self, "clock") else (0, 0)
        self.begin(self.games[self.number % len(self.games)])

    def begin(self, moves):
        self.moves, self.agents = list(moves), list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: self.info(agent) for agent in self.agents}
        self.agent_selection = f"player_{self.moves[0][0]}"

    def observe(self, agent):
        return np.array([int(agent[-1]), self.clock], np.float32)

    def info(self, agent):
        return {}

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        _, rewards, terminated = self.moves.pop(0)
        self.clock, self._cumulative_rewards[self.agent_selection] = self.clock + 1, 0
        self.rewards = {agent: rewards[int(agent[-1])] for agent in self.agents}
        self.terminations = {agent: int(agent[-1]) in terminated for agent in self.agents}
        self.truncations = {agent: not self.moves and not self.terminations[agent] for agent in self.agents}
        self.infos = {agent: self.info(agent) for agent in self.agents}
        self._accumulate_rewards()
        if self.moves:
            self.agent_selection = f"player_{self.moves[0][0]}"
        self._deads_step_first()


class Brawl(Scripted):
    """Three players move in a random order, with masks and costs, and one is knocked out. Higher moves pay more.

    Games are longer on later ranks, and some are cut.
    """

    def __init__(self):
        self.possible_agents, self.rng = ["player_0", "player_1", "player_2"], np.random.default_rng()

    def reset(self, seed=None, options=None):
        self.rng, self.clock = self.rng if seed is None else np.random.default_rng(seed), 0
        moves = [(player, self.rng.normal(size=3), ()) for player in self.rng.integers(3, size=4 + 3 * rank())]
        moves.append((2, (0, 0, -1), (2,)))
        moves += [(player, self.rng.normal(size=3), ()) for player in self.rng.integers(2, size=3)]
        self.begin([*moves, (0, (1, -1, 0), (0, 1) if self.rng.random() < 0.5 else ())])

    def info(self, agent):
        return {"action_mask": np.arange(3) != self.clock % 3, "cost": 0.1}

    def step(self, action):
        if action is not None:
            assert action != self.clock % 3
            player, rewards, terminated = self.moves[0]
            self.moves[0] = (player, np.add(rewards, action * (np.arange(3) == player)), terminated)
        super().step(action)


class Higher(Scripted):
    """Each of two players names 0, 1 or 2, and the higher number wins. `masks` gives the mask at each of the moves."""

    def __init__(self, masks=((1, 1, 1), (1, 1, 1))):
        self.possible_agents, self.masks = ["player_0", "player_1"], [*masks, (0, 0, 0)]

    def reset(self, seed=None, options=None):
        self.clock, self.named = 0, []
        self.begin([(0, (0, 0), ()), (1, (0, 0), (0, 1))])

    def info(self, agent):
        return {"action_mask": np.array(self.masks[self.clock], np.int8)}

    def step(self, action):
        self.named.append(action)
        if len(self.named) == 2:
            result = np.sign(self.named[0] - self.named[1])
            self.moves[0] = (1, (result, -result), (0, 1))
        super().step(action)
