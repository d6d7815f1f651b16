"""Small tasks that only a long memory, a set encoder or message passing can solve. Each pays 1 for the right answer."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence


class Cue(gym.Env):
    """Shows one of four cues, then `delay` - 1 random other symbols, and then asks for the cue. Guessing gets 0.25."""

    observation_space, action_space = Discrete(9), Discrete(4)

    def __init__(self, delay=40):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(4), 0
        return self.cue, {}

    def step(self, action):
        self.time += 1
        is_over = self.time > self.delay
        seen = 8 if self.time >= self.delay else 4 + self.np_random.integers(4)
        return seen, float(is_over and action == self.cue), is_over, False, {}


class Pick(gym.Env):
    """Shows items with different keys, and asks for the label of the one with a given key."""

    observation_space = Dict(wanted=Discrete(10), things=Sequence(Dict(key=Discrete(10), label=Discrete(4))))
    action_space = Discrete(4)

    def __init__(self, fewest=1, most=5):
        self.fewest, self.most = fewest, most

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.most + 1)
        keys, labels = self.np_random.permutation(10)[:count], self.np_random.integers(4, size=count)
        chosen = self.np_random.integers(count)
        things = tuple({"key": key, "label": label} for key, label in zip(keys, labels, strict=True))
        self.seen, self.answer = {"wanted": keys[chosen], "things": things}, labels[chosen]
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.answer), True, False, {}


class TwoHops(gym.Env):
    """Shows a directed ring of coloured nodes in a random order, and asks for the colour two hops from a marked one."""

    observation_space, action_space = Graph(Box(0, 1, (4,)), Discrete(1)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(5, 9)
        ring, colours = self.np_random.permutation(count), self.np_random.integers(3, size=count)
        nodes = np.eye(4, dtype=np.float32)[colours]
        nodes[ring[0], 3] = 1
        links = np.stack([ring, np.roll(ring, -1)], axis=1).astype(np.int32)
        self.seen, self.answer = GraphInstance(nodes, np.zeros(count, np.int64), links), colours[ring[2]]
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.answer), True, False, {}
