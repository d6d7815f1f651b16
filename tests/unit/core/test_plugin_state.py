import array
import itertools
import queue
import random
import re
import threading
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from lit_ppo import Schedule
from lit_ppo.support.plugins import build_plugin
from lit_ppo.support.user_state import PluginState


class RunningMean:
    def __init__(self):
        self.mean, self.count = np.zeros(2), 0


@dataclass(slots=True)
class Slotted:
    count: int = 0


@dataclass(slots=True, frozen=True)
class Frozen:
    count: int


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


Pair = namedtuple("Pair", "first second")


@dataclass
class Cell:
    visits: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


class Table:
    values = np.zeros(2)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


class Holder(Schedule):
    def __init__(self, make):
        super().__init__()
        self.held = make()


def resume(make, change):
    """Return a plug-in that `change` has changed, and a new one that has loaded its state."""
    original, resumed = (build_plugin("key", Holder, Schedule, make) for _ in range(2))
    (state := PluginState(original, torch.device("cpu"))).start()
    change(original)
    torch.save(state.state_dict(), "state")
    assert state.problems == []
    PluginState(resumed, torch.device("cpu")).load_state_dict(torch.load("state", weights_only=True))
    return original, resumed


def count_in(held, name):
    setattr(held, name, getattr(held, name) + 1)
    return np.sum(getattr(held, name))


def made_on_first_use(cls, name):
    def use(plugin):
        plugin.held = plugin.held or cls()
        return count_in(plugin.held, name)

    return use


def count_nested(plugin):
    inner = plugin.held["outer"]
    inner[len(inner)] += 1
    return len(inner)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: {"obs": RunningMean(), "f": len}, lambda own: count_in(own.held["obs"], "count") + own.held["f"]("")),
        (lambda: {"a": Table()}, lambda own: count_in(own.held["a"], "values")),
        (dict, lambda own: count_in(own.held.setdefault((0, 1), Cell()), "visits")),
        (deque, lambda own: own.held.append(Pair(1, 2)) or sum(pair.second for pair in own.held)),
        (lambda: defaultdict(lambda: defaultdict(int)), count_nested),
        (np.random.RandomState, lambda own: own.held.rand()),
        (lambda: [random.Random(), np.random.default_rng()], lambda own: [rng.random() for rng in own.held]),
        (list, lambda own: (own.held or own.held.append(np.random.default_rng()) or own.held)[0].random()),
        (lambda: None, made_on_first_use(RunningMean, "count")),
        (lambda: None, made_on_first_use(Table, "values")),
        (Slotted, lambda own: count_in(own.held, "count")),
        (lambda: None, made_on_first_use(Slotted, "count")),
        (list, lambda own: own.held.append(Frozen(len(own.held))) or sum(item.count for item in own.held)),
        (lambda: {"lock": threading.Lock(), "n": Slotted()}, lambda own: count_in(own.held["n"], "count")),
        (lambda: [re.compile("a"), Slotted()], lambda own: count_in(own.held[1], "count") + len(own.held[0].pattern)),
        (queue.Queue, lambda own: own.held.put(1) or own.held.qsize()),
    ],
)
def test_objects_survive_inside_containers_and_if_they_were_made_later(make, use, caplog):
    original, resumed = resume(make, use)
    assert use(resumed) == use(original) and not caplog.text


@pytest.mark.parametrize(
    ("make", "change", "obstacle"),
    [
        (lambda: None, lambda own: setattr(own, "held", [lambda: 0]), "function"),
        (lambda: len, lambda own: setattr(own, "held", max), "builtin_function_or_method"),
        (lambda: None, lambda own: setattr(own, "held", pytest.ExitCode.OK), "ExitCode"),
        (lambda: partial(max, 1), lambda own: setattr(own, "held", partial(max, 2)), "partial"),
        (itertools.count, lambda own: next(own.held), "count"),
        (lambda: (own for own in "abc"), lambda own: next(own.held), "generator"),
        (lambda: array.array("i"), lambda own: own.held.append(1), "array"),
        (bytearray, lambda own: own.held.append(1), "bytearray"),
        (list, lambda own: own.held.append(own.held), "list"),
    ],
)
def test_a_save_names_an_attribute_that_a_resume_could_not_restore(make, change, obstacle):
    (state := PluginState(plugin := build_plugin("key", Holder, Schedule, make), torch.device("cpu"))).start()
    change(plugin)
    state.state_dict()
    assert state.problems == [f"Holder.held could not be resumed, since a checkpoint cannot rebuild its {obstacle}."]
