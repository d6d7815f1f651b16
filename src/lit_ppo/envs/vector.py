"""One way to step a Gymnasium vector env, whichever of the three reset modes it has."""

from copy import deepcopy
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.batch import map_tensors
from lit_ppo.envs.adapter import five_values, spec_of
from lit_ppo.envs.arrays import Array, NumPyArrays, TorchArrays, arrays_of, library_of
from lit_ppo.envs.infos import info_of
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.vector_masks import VectorMasks
from lit_ppo.errors import BadInput
from lit_ppo.plain import plain
from lit_ppo.spaces import Arrays, Layout


class Ending(NamedTuple):
    """The K episodes that ended at one step."""

    envs: list[int]
    obs: Arrays  # [K, ...]: their last observations
    infos: list[dict[str, Any]]


class Outcome(NamedTuple):
    """What one action in each env earned: [B], and zero or false at a filler step. The next step may overwrite them."""

    reward: Array
    cost: Array
    terminated: Array
    truncated: Array
    ending: Ending | None


class Envs:
    """`obs`, `mask`, `first` and `active` describe the step that is about to be taken. It may overwrite `obs`.

    They are tensors if the env gives tensors, and then it is given tensors too.
    """

    obs: dict[str, Array]
    mask: Array | None
    first: Array
    active: Array
    arrays: NumPyArrays | TorchArrays

    def __init__(self, vector: VectorEnv) -> None:
        self.vector = vector
        self.size = vector.num_envs
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        spec = spec_of(vector)
        self.observations = Layout(spec.observation, "obs")
        self.actions = Layout(spec.action, "action")
        self.masks = VectorMasks(vector, spec.action)
        self.first = np.ones(self.size, bool)

    def reset(self, seed: int | None) -> None:
        """Gymnasium gives env i the seed `seed + i`."""
        obs, info = self.vector.reset(seed=seed)
        if not isinstance(info, dict):
            raise BadInput(f"data.env: a vector env's info must be a dict, not a {type(info).__name__}.")
        self.arrays = arrays = arrays_of(obs)
        self.first, self.active = arrays.full((2, self.size), True, bool)
        self._no_cost, self._library = arrays.full((self.size,), 0, arrays.real), library_of(self.first)
        self.obs, self.mask = self.observations.flatten(obs, arrays.convert), self.masks.read(obs, info, self.active)

    def step(self, action: Arrays) -> Outcome:
        convert, where = self.arrays.convert, self._library.where
        obs, reward, terminated, truncated, info = five_values(
            self.vector.step(self.actions.unflatten(action, convert))
        )
        self.obs = self.observations.flatten(obs, convert)
        reward, cost = convert(reward, self.arrays.real), self._cost(info)
        terminated, truncated = convert(terminated, bool), convert(truncated, bool)

        if self.mode is AutoresetMode.NEXT_STEP:
            # The step after an ending ignores its action and only delivers the next episode's first observation.
            reward, cost = where(self.active, reward, 0.0), where(self.active, cost, 0.0)
            terminated, truncated = terminated & self.active, truncated & self.active
            done = terminated | truncated
            self.first, self.active = ~self.active, ~done
        else:
            self.first = done = terminated | truncated
        self.mask = self.masks.read(obs, info, self.active if self.mode is AutoresetMode.SAME_STEP else ~done)
        if not len(ended := where(done)[0]):
            return Outcome(reward, cost, terminated, truncated, None)

        if self.mode is AutoresetMode.SAME_STEP:
            ended_obs = self._final_obs(info["final_obs"], ended)
            info = info.get("final_info", info)
            cost = where(done, self._cost(info), cost)
        elif "final_obs" in info or "final_observation" in info:
            raise BadInput(
                'data.env: the vector env resets in the same step. It must set metadata["autoreset_mode"] to '
                'AutoresetMode.SAME_STEP, and give info["final_obs"].'
            )
        else:
            ended_obs = {name: part[ended] for name, part in self.obs.items()}
        envs = ended.tolist()
        ending = Ending(envs, ended_obs, [info_of(info, index) for index in envs])
        if self.mode is AutoresetMode.DISABLED:  # a reset may clear the env's own arrays
            reward, cost, terminated, truncated = map(deepcopy, (reward, cost, terminated, truncated))
            self._reset_some(done)
        return Outcome(reward, cost, terminated, truncated, ending)

    def _reset_some(self, which: Array) -> None:
        obs, info = self.vector.reset(options={"reset_mask": deepcopy(which)})
        self.obs = self.observations.flatten(obs, self.arrays.convert)
        if (mask := self.masks.read(obs, info, which)) is not None:
            self.mask = mask if self.mask is None else mask & self.mask  # each allows all in the other's rows

    def _cost(self, info: dict[str, Any]) -> Array:
        return self.arrays.convert(info["cost"], self.arrays.real) if "cost" in info else self._no_cost

    def _final_obs(self, final: Any, ended: Array) -> Arrays:
        if isinstance(final, np.ndarray) and final.dtype == object:
            each = [self.observations.flatten(final[index], self.arrays.convert) for index in ended.tolist()]
            return {name: self._library.stack([obs[name] for obs in each]) for name in self.obs}
        return {name: part[ended] for name, part in self.observations.flatten(final, self.arrays.convert).items()}

    def snapshot(self) -> list[dict[str, Any]] | None:
        vector: Any = self.vector
        return plain(vector.call("snapshot")) if vector.metadata.get("restorable") else None

    def restore(self, snapshots: list[dict[str, Any]] | None) -> None:
        """Put each env back where it was. After a `CannotRestore` the envs need a `reset`."""
        vector: Any = self.vector
        if snapshots is None or not vector.metadata.get("restorable"):
            raise CannotRestore("an env that comes as a VectorEnv cannot be replayed")
        if len(snapshots) != self.size:
            raise CannotRestore(f"the checkpoint has {len(snapshots)} envs a rank and this run has {self.size}")
        vector.set_attr("to_restore", map_tensors(methodcaller("numpy"), snapshots))
        self.reset(seed=None)
        if problem := next(filter(None, vector.get_attr("restore_problem")), None):
            raise CannotRestore(problem)
