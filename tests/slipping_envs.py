"""One small task, returned in any form, behind each of the interfaces that an env may have."""

import logging
from contextlib import closing, contextmanager
from types import MappingProxyType

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import VectorWrapper

from lit_ppo import Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.support import distributed
from tests.toy_teams import Twin

KINDS = ("sync", "async", "vector", "agents")
ARRAYS = {
    "array": np.asarray,
    "plain": lambda value: np.squeeze(value).tolist(),
    "list": lambda value: np.atleast_1d(value).tolist(),
    "tuple": lambda value: tuple(np.atleast_1d(value)),
    "extra axis": lambda value: np.asarray(value)[..., None],
    "leading axis": lambda value: np.asarray(value)[None],
    "float64": lambda value: np.asarray(value, np.float64),
    "tensor": lambda value: torch.tensor(np.asarray(value)),
    "gradient": lambda value: torch.tensor(np.asarray(value, np.float64), requires_grad=True),
    "list of tensors": lambda value: list(torch.tensor(np.atleast_1d(value).astype(float), requires_grad=True)),
}
FLAGS = ARRAYS | {"int": lambda value: np.asarray(value, int).tolist(), "numpy": lambda value: np.asarray(value)[()]}
INFOS = {"dict": dict, "none": lambda _: None, "mapping": MappingProxyType}


class Task(gym.Env):
    """Shows `show` of 0, 1 or 2, pays half of that number, and ends after three steps, by truncation on a 2."""

    action_space = Discrete(2)

    def __init__(self, space=None, show=lambda number: [number], info=dict):
        self.observation_space, self.show, self.info = Box(0, 2, (1,)) if space is None else space, show, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), self.info()

    def step(self, action):
        reward, self.t = self.number / 2, self.t + 1
        ended = self.t == 3
        return self.look(), reward, ended and self.number < 2, ended and self.number == 2, self.info()

    def look(self):
        self.number = int(self.np_random.integers(3))
        return self.show(self.number)


class Agents(Twin):
    def __init__(self, inner):
        self.inner, self.possible_agents = inner, [7]


def slipping(base, obs="array", reward="array", flags="array", info="dict", result=tuple):
    """Return a subclass of `base` that gives the same values in the named forms."""

    def each(form, values):
        return {key: form(value) for key, value in values.items()} if base is Agents else form(values)

    class Slipping(base):
        def reset(self, *, seed=None, options=None):
            seen, infos = super().reset(seed=seed, options=options)
            return result([each(ARRAYS[obs], seen), INFOS[info](each(INFOS[info], infos) or {})])

        def step(self, action):
            seen, paid, *ends, infos = super().step(action.numpy() if isinstance(action, torch.Tensor) else action)
            values = [each(ARRAYS[obs], seen), each(ARRAYS[reward], paid), *(each(FLAGS[flags], end) for end in ends)]
            return result([*values, INFOS[info](each(INFOS[info], infos) or {})])

    return Slipping


def make_envs(kind, task=Task, info_keys=None, **forms):
    def make():
        if kind == "vector":
            envs = gym.vector.SyncVectorEnv([task] * 2)
            return slipping(VectorWrapper, **forms)(envs) if forms else envs
        if kind == "agents":
            return slipping(Agents, **forms)(task()) if forms else Agents(task())
        return slipping(gym.Wrapper, **forms)(task()) if forms else task()

    return EnvMaker(make, {}, (), "async" if kind == "async" else "sync", False, info_keys or {}).vector(2)


def roll(envs, steps=8, **options):
    names = envs.single_action_space if isinstance(envs.single_action_space, gym.spaces.Dict) else ["action"]
    with closing(envs):
        actions = {name: torch.zeros(envs.num_envs, dtype=int) for name in names}
        return Roller(envs, lambda step, memory: (actions, None, None), seed=0, **options).roll(steps)


@contextmanager
def warnings_given():
    """Collect the texts that a new run would warn of."""
    texts, handler = [], logging.Handler()
    handler.emit = lambda record: texts.append(record.getMessage())
    distributed.forget_warnings()
    distributed.log.addHandler(handler)
    try:
        yield texts
    finally:
        distributed.log.removeHandler(handler)
