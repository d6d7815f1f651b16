"""Every env, wrapper and plug-in gets its own copy of what the config gave."""

import threading
from collections import OrderedDict
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch

from lit_ppo import RewardSignal, Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.support.plugins import build_plugin
from lit_ppo.support.trees import own_copy
from tests.toy_envs import Counter


class Taking(Counter):
    def __init__(self, config):
        super().__init__(config["episode"].pop("length", 3) + config["bonuses"].pop())

    def reset(self, *, seed=None, options=None):
        self.level = (options or {"task": {}})["task"].pop("level", 0)
        return super().reset(seed=seed)


class TakingWrapper(gym.Wrapper):
    def __init__(self, env, steps):
        super().__init__(env)
        self.first_step = steps.pop(0)


def config():
    return {"config": {"episode": {"length": 20}, "bonuses": [1]}}


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_an_env_or_a_wrapper_that_changes_its_arguments_changes_nobody_elses(vectorization):
    wrappers = [{"class_path": TakingWrapper, "init_args": {"steps": [7, 8]}}]
    maker = EnvMaker(Taking, config(), wrappers, vectorization, num_workers=1)
    with closing(maker.vector(3)) as envs:
        assert (envs.call("length"), envs.call("first_step")) == ((21,) * 3, (7,) * 3)
    assert maker.kwargs == config()


def test_each_reset_gets_its_own_options():
    with closing(EnvMaker(Taking, config()).vector(2)) as envs:
        roller = Roller(envs, lambda step, memory: (torch.zeros(2, dtype=int), None, None))
        roller.reset_options = {"task": {"level": 4}}
        roller.roll(25)
        assert envs.call("level") == (4, 4) and envs.call("episode") == (1, 1)


def test_a_plug_in_that_changes_its_arguments_leaves_the_config_as_it_was():
    class Mine(RewardSignal):
        def __init__(self, weights):
            super().__init__()
            self.weight = weights.pop("own")

    choice = {"class_path": Mine, "init_args": {"weights": {"own": 2.0}}}
    assert [build_plugin("key", choice, RewardSignal).weight for _ in range(2)] == [2, 2]


def test_data_is_copied_at_any_depth():
    given = OrderedDict(start=(np.zeros(2), torch.zeros(2)), seen=[{1}])
    copied = own_copy(given)
    for array in copied["start"]:
        array += 1
    copied["seen"][0].add(2)
    assert type(copied) is OrderedDict and not any(array.any() for array in given["start"]) and given["seen"] == [{1}]


@pytest.mark.parametrize(
    "shared", [threading.Lock(), torch.nn.Linear(1, 1), np.zeros(2**18), torch.zeros(1).share_memory_()]
)
def test_any_other_object_and_a_data_set_stay_shared(shared):
    assert own_copy({"parts": [shared]})["parts"][0] is shared
