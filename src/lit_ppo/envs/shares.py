"""Several envs in one worker. Gymnasium's `AsyncVectorEnv` takes each worker's share of the envs for a single env."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.envs.sync import SyncEnvs, stack_infos
from lit_ppo.support.errors import BadInput

RESULTS = "results"  # in a share's info: its envs' own results, in a tuple so that Gymnasium does not stack them


def split_evenly(envs: int, workers: int) -> list[list[int]]:
    """Return the indices of each worker's envs. The first share is the largest."""
    return [share.tolist() for share in np.array_split(range(envs), min(workers, envs))]


class Share(gym.Env):
    """One worker's envs. Observations and actions are padded to `width` rows, since all workers need equal spaces."""

    def __init__(self, envs: Sequence[gym.Env], first: int, width: int) -> None:
        self.envs, self.first, self.width = _Unstacked(envs), first, width
        self.metadata, self.spaces = envs[0].metadata, (envs[0].observation_space, envs[0].action_space)
        self.observation_space, self.action_space = (batch_space(space, width) for space in self.spaces)
        self._observations, self._actions = Layout(self.spaces[0], "obs"), Layout(self.spaces[1], "action")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        assert options is not None
        mask = options["masks"][self.first : self.first + self.envs.num_envs]
        obs, infos = self.envs.reset(seed=seed, options=options["for_envs"] | {"reset_mask": mask})
        return self._padded(obs), {RESULTS: (infos,)}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (size := self.envs.num_envs) < self.width:
            action = _rows(self._actions, action, slice(size))
        obs, *numbers, infos = self.envs.step(action)
        return self._padded(obs), 0.0, False, False, {RESULTS: (*(part.tolist() for part in numbers), infos)}

    def call_each(self, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple:
        return self.envs.call(name, *args, **kwargs)

    def set_each(self, setting: tuple[str, list]) -> None:
        self.envs.set_attr(*setting)

    setting = property(fset=set_each, fget=lambda _: None)  # Gymnasium can set an attribute for each worker

    def close(self) -> None:
        with ExitStack() as each:  # also if one of them raises
            for env in self.envs.envs:
                each.callback(env.close)

    def _padded(self, obs: Any) -> Any:
        size = self.envs.num_envs
        return obs if size == self.width else _rows(self._observations, obs, np.arange(self.width) % size)


class SharedEnvs(VectorEnv):
    """Presents the envs of all shares as one vector env, with no autoreset. The next step overwrites an observation."""

    def __init__(self, workers: AsyncVectorEnv, shares: list[list[int]]) -> None:
        self.workers, self.shares, self.metadata = workers, shares, workers.metadata
        self.num_envs, width = sum(map(len, shares)), len(shares[0])
        self.single_observation_space, self.single_action_space = spaces = workers.call("spaces")[0]
        self.observation_space, self.action_space = (batch_space(space, self.num_envs) for space in spaces)
        self._observations, self._actions = Layout(spaces[0], "obs"), Layout(spaces[1], "action")
        self._envs = np.array([np.resize(share, width) for share in shares])  # [workers, width]: the env in each row
        is_real = np.array([np.arange(width) < len(share) for share in shares]).ravel()
        self._real_rows = slice(None) if is_real.all() else is_real

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        for_envs = dict(options or {})
        masks = for_envs.pop("reset_mask", np.ones(self.num_envs, bool))
        seeds: Any = None if seed is None else [seed + share[0] for share in self.shares]
        options = {"for_envs": for_envs, "masks": masks, "reset_mask": masks[self._envs].any(1)}
        obs, info = self.workers.reset(seed=seeds, options=options)
        each: Any = (
            own[0] if own else [{}] * len(share) for own, share in zip(info[RESULTS], self.shares, strict=True)
        )
        return self._joined(obs), stack_infos(list(chain(*each)))

    def step(self, actions: Any) -> Any:
        obs, *_, info = self.workers.step(_rows(self._actions, actions, self._envs))
        *numbers, infos = (list(chain(*parts)) for parts in zip(*info[RESULTS], strict=True))
        return self._joined(obs), *map(np.array, numbers), stack_infos(infos)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple:
        """Return each env's attribute, or the result of its method."""
        return tuple(chain(*self.workers.call("call_each", name, args, kwargs)))

    get_attr = call

    def set_attr(self, name: str, values: Any) -> None:
        """Give each env its own entry of a list or tuple, or all of them any other value."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise BadInput(f"set_attr got {len(values)} values for {self.num_envs} envs.")
        self.workers.set_attr("setting", [(name, [values[index] for index in share]) for share in self.shares])

    def render(self) -> tuple:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.workers.close(**kwargs)

    def _joined(self, obs: Any) -> Any:
        parts = self._observations.flatten(obs).items()
        return self._observations.unflatten(
            {name: part.reshape(self._envs.size, *part.shape[2:])[self._real_rows] for name, part in parts}
        )


class _Unstacked(SyncEnvs):
    """Leaves the infos as a list, for `SharedEnvs` to stack with those of the other shares."""

    stack_infos: Any = staticmethod(list)


def _rows(layout: Layout, batch: Any, rows: Any) -> Any:
    return layout.unflatten({name: part[rows] for name, part in layout.flatten(batch).items()})
