"""`data.vectorization: sync`: stepping the envs in turn, in this process."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from lit_ppo.envs.adapter import users_own
from lit_ppo.envs.infos import BatchStepResult, Options, ResetResult
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.support.errors import BadInput


def make_each(make: Callable[[int], gym.Env], indices: Iterable[int]) -> list[gym.Env]:
    """Make an env for each index. If one fails, close the others, since they may hold a simulator's licences."""
    envs = []
    with ExitStack() as on_failure:
        for index in indices:
            envs.append(make(index))
            on_failure.callback(envs[-1].close)
        on_failure.pop_all()
    if len({id(users_own(env.unwrapped)) for env in envs}) < len(envs):
        raise BadInput("data.env returned the same env twice. It must make a new one at each call.")
    return envs


def seeds_for(seed: Sequence[int | None] | int | None, count: int) -> Sequence[int | None]:
    """Return a seed for each env, by Gymnasium's rule."""
    return range(seed, seed + count) if isinstance(seed, int | np.integer) else seed or [None] * count


def stack_infos(infos: Sequence[dict]) -> dict[str, Any]:
    """Stack each key's values. As in Gymnasium, `_key` says which envs gave one, and the other rows mean nothing."""
    stacked = {}
    for key, filler in dict(chain.from_iterable(map(dict.items, filter(None, infos)))).items():
        stacked[key] = np.array([info.get(key, filler) for info in infos])
        stacked[f"_{key}"] = np.array([key in info for info in infos])
    return stacked


class SyncEnvs(SyncVectorEnv):
    """A `SyncVectorEnv` with less overhead, since Gymnasium's `step` takes longer than a cheap env's own.

    It skips what `Adapter` has already done, and has no autoreset.
    """

    def __init__(self, envs: Sequence[gym.Env], stack_infos: Callable = stack_infos) -> None:
        makers = [partial(envs.__getitem__, index) for index in range(len(envs))]
        super().__init__(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
        self._stack_infos = stack_infos
        self._nested_actions = isinstance(self.single_action_space, Dict | Tuple)
        is_nested = isinstance(space := self.single_observation_space, Dict | Tuple)
        self._layout = Layout(space, "obs") if is_nested else None
        self._latest: list[Any] = [None] * len(envs)  # each env's observation

    def reset(self, *, seed: Sequence[int | None] | int | None = None, options: Options | None = None) -> ResetResult:
        options, seeds = dict(options or {}), seeds_for(seed, self.num_envs)
        infos: list[dict] = [{}] * self.num_envs
        for index in np.flatnonzero(options.pop("reset_mask", [True] * self.num_envs)).tolist():
            self._latest[index], infos[index] = self.envs[index].reset(seed=seeds[index], options=options)
        return self._stack_observations(), self._stack_infos(infos)

    def step(self, actions: Any) -> BatchStepResult:
        each = iterate(self.action_space, actions) if self._nested_actions else actions
        results = [env.step(action) for env, action in zip(self.envs, each, strict=True)]
        self._latest[:], rewards, terminated, truncated, infos = zip(*results, strict=True)
        stacked = self._stack_infos(infos)
        return self._stack_observations(), np.array(rewards), np.array(terminated), np.array(truncated), stacked

    def call_each(self, name: str, arguments: Sequence[tuple]) -> None:
        for env, given in zip(self.envs, arguments, strict=True):
            env.get_wrapper_attr(name)(*given)

    def _stack_observations(self) -> Any:
        layout = self._layout
        return np.array(self._latest) if layout is None else layout.unflatten(layout.stack(self._latest))
