"""Tiny PettingZoo envs whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

from tests.toy_envs import rank


class Crew(ParallelEnv):
    """Agent i is there from step `spans[i][0]` to `spans[i][1]`. It observes (i, t) and earns (i + 1) t for reaching t.

    The state is 10 t. Other envs override `observe`, `reward` and `info`.
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, spans=((0, 5), (0, 5), (0, 3)), truncate=False, names=None):
        self.spans, self.truncate = spans, truncate
        self.possible_agents = names or [f"crew_{i}" for i in range(len(spans))]

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return Discrete(2)

    def state(self):
        return np.array([10.0 * self.t])

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)  # as many hand-written envs do, even without a seed
        self.t, self.agents = 0, []
        observations, *_, infos = self._advance({})
        return observations, infos

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.t += 1
        return self._advance({agent: self.reward(self.possible_agents.index(agent), actions) for agent in actions})

    def _advance(self, rewards):
        numbers = {agent: i for i, agent in enumerate(self.possible_agents)}
        self.agents = [agent for agent, i in numbers.items() if self.spans[i][0] <= self.t < self.spans[i][1]]
        shown = {agent: i for agent, i in numbers.items() if agent in rewards or agent in self.agents}
        terminated, truncated = ({a: a not in self.agents and self.truncate == cut for a in shown} for cut in (0, 1))
        observations = {agent: self.observe(i) for agent, i in shown.items()}
        return observations, rewards, terminated, truncated, {agent: self.info(i) for agent, i in shown.items()}

    def observe(self, i):
        return np.array([i, self.t], np.float32)

    def reward(self, i, actions):
        return (i + 1.0) * self.t

    def info(self, i):
        return {}


class Stateless(Crew):
    state = ParallelEnv.state


class Mixed(Crew):
    """Two pilots with masks, one in the info and one in the observation, and a continuous gunner that joins late and
    has a secret. It raises on an illegal action, and an agent's last mask is all false."""

    def __init__(self, spans=((0, 7), (0, 4), (2, 6), (0, 7)), truncate=True, dead_end=None):
        super().__init__(spans, truncate, ["pilot_0", "pilot_1", "gunner", "scout"])
        self.masks, self.dead_end = {}, dead_end

    def observation_space(self, agent):
        seen = Box(-np.inf, np.inf, (3,))
        extra = {"gunner": {"secret": Discrete(3, start=1)}, "scout": {"action_mask": Box(0, 1, (4,), np.int8)}}
        return Dict(seen=seen, **extra[agent]) if agent in extra else seen

    def action_space(self, agent):
        return Box(0, 5, (2,)) if agent == "gunner" else Discrete(4, start=-1)

    def observe(self, i):
        self.masks[i] = mask = (self.rng.random(4) < 0.3).astype(np.int8)
        mask[self.rng.integers(4)] = 1
        mask *= self.t < self.spans[i][1] and [i, self.t] != self.dead_end
        seen = (self.rng.normal(size=3) + self.t).astype(np.float32)
        return [seen, seen, {"seen": seen, "secret": self.rng.integers(1, 4)}, {"seen": seen, "action_mask": mask}][i]

    def reward(self, i, actions):
        action = actions[self.possible_agents[i]]
        assert i == 2 or self.masks[i][action + 1], "an illegal action"
        return float(np.sum(action))

    def info(self, i):
        return {"action_mask": self.masks[i], "cost": 1} if i < 2 else {}


class Game(Crew):
    """One step, in which all see the same, and share what `pay` gives."""

    def __init__(self, agents=2):
        super().__init__([(0, 1)] * agents)

    def observe(self, i):
        return np.ones(2, np.float32)

    def reward(self, i, actions):
        return self.pay(*actions.values()) / len(actions)

    def pay(self, first, second):
        return [[0, 2], [2, -1]][first][second]


class Pairs(Game):
    def __init__(self):
        super().__init__(4)

    def pay(self, a, b, c, d):
        return float(a == b != c == d)


class ByRank(Crew):
    """The last agent is there only on rank 1, and the one before it on neither."""

    def __init__(self):
        super().__init__([(0, 3), (9, 9), (0, 3 * rank())])


class Twin(ParallelEnv):
    """A Gymnasium env as a PettingZoo one."""

    metadata = {}  # noqa: RUF012

    def __init__(self, name):
        self.inner, self.possible_agents = gym.make(name), [7]

    def observation_space(self, agent):
        return self.inner.observation_space

    def action_space(self, agent):
        return self.inner.action_space

    def reset(self, seed=None, options=None):
        self.agents = [7]
        return tuple({7: part} for part in self.inner.reset(seed=seed))

    def step(self, actions):
        result = self.inner.step(actions[7])
        self.agents = [] if any(result[2:4]) else [7]
        return tuple({7: part} for part in result)
