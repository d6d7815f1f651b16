import random
from collections import defaultdict, deque

import numpy as np
import torch
from gymnasium.spaces import Discrete

from lit_ppo import Schedule
from lit_ppo.core.plugin_state import PluginState
from lit_ppo.core.plugins import build_plugin


class RunningMean:
    def __init__(self):
        self.mean, self.count = np.zeros(2), 0


class Stateful(Schedule):
    def __init__(self, rate=1.0):
        super().__init__()
        self.rate, self.space, self.function = rate, Discrete(2), lambda x: x + 1
        self.running, self.counts, self.recent = RunningMean(), defaultdict(int), deque(maxlen=2)
        self.python, self.numpy, self.torch = random.Random(), np.random.default_rng(), torch.Generator()
        self.register_buffer("total", torch.zeros(()))

    def advance(self, key):
        draws = [self.python.random(), self.numpy.random(), torch.rand((), generator=self.torch).item()]
        self.running.count, self.running.mean = self.function(self.running.count), self.running.mean + draws[:2]
        self.counts[key] += 1
        self.recent.append(np.float32(draws[2]))
        self.total += draws[0]
        return self.running.count, self.running.mean.tolist(), dict(self.counts), list(self.recent), self.total.item()


def test_all_that_a_plug_in_changed_survives_a_safe_load_and_its_settings_come_from_the_new_config():
    original = build_plugin("key", Stateful, Schedule)
    resumed = build_plugin("key", {"class_path": Stateful, "init_args": {"rate": 2.0}}, Schedule)
    for key in [(0, 1), (0, 1), "a"]:
        original.advance(key)

    torch.save(PluginState(original, torch.device("cpu")).state_dict(), "state")
    PluginState(resumed, torch.device("cpu")).load_state_dict(torch.load("state", weights_only=True))

    assert resumed.advance("new") == original.advance("new") and resumed.rate == 2
