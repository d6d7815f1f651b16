"""One way to step a Gymnasium vector env, whichever of the three reset modes it has."""

from collections.abc import Iterable, Mapping
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.core.packing import NotData, pack, unpack
from lit_ppo.core.spaces import Arrays, Layout
from lit_ppo.core.trees import map_tensors
from lit_ppo.envs.adapter import five_values, spec_of, two_values
from lit_ppo.envs.arrays import Array, NumPyArrays, TorchArrays, arrays_of, library_of
from lit_ppo.envs.infos import ALWAYS, BAD_COST, as_info, info_of
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.vector_masks import VectorMasks
from lit_ppo.support.errors import BadInput
from lit_ppo.support.notices import warn_once
from lit_ppo.support.serialization import to_serializable


class Ending(NamedTuple):
    """The K episodes that ended at one step."""

    envs: list[int]
    obs: Arrays  # [K, ...]: their last observations
    infos: list[dict[str, Any]]


class Outcome(NamedTuple):
    """The result of one step, as [B] arrays that the next step may overwrite. An autoreset step has zeros."""

    reward: Array
    terminated: Array
    truncated: Array
    infos: dict[str, tuple[Array, Array]]  # for each key that was given: its values, and which envs gave one
    ending: Ending | None


class Envs:
    """Steps a vector env. `obs`, `mask`, `first` and `active` describe the next step, which may overwrite `obs`.

    They are tensors if the env gives tensors, and then it is given tensors too.
    """

    obs: dict[str, Array]
    mask: Array | None
    first: Array
    active: Array
    arrays: NumPyArrays | TorchArrays

    def __init__(self, vector: VectorEnv, info_keys: Iterable[str] = ()) -> None:
        self.vector, self.asked_keys = vector, tuple(info_keys)
        self.info_keys = tuple(dict.fromkeys([*self.asked_keys, *ALWAYS]))
        self.reset_options: dict[str, Any] = {}
        self.size = vector.num_envs
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        spec = spec_of(vector)
        self.observations = Layout(spec.observation, "obs")
        self.actions = Layout(spec.action, "action")
        self.masks = VectorMasks(vector, spec.action)
        self.first = np.ones(self.size, bool)

    def reset(self, seed: int | None) -> None:
        """Reset all envs. Gymnasium gives env i the seed `seed + i`."""
        options = {"options": dict(self.reset_options)} if self.reset_options else {}
        obs, info = two_values(self.vector.reset(seed=seed, **options))
        self.arrays = arrays = arrays_of(obs)
        self.first, self.active = arrays.full((2, self.size), True, bool)
        self._library = library_of(self.first)
        self.obs, self.mask = self._read(obs, self.size), self.masks.read(obs, info, self.active)

    def step(self, action: Arrays) -> Outcome:
        where, per_env = self._library.where, self._per_env
        result = self.vector.step(self.actions.unflatten(action, self.arrays.convert))
        obs, reward, terminated, truncated, info = five_values(result)
        self.obs, infos = self._read(obs, self.size), self._info_values(info, self.active) if info else {}
        reward = per_env(reward, self.arrays.real, "the reward")
        terminated, truncated = per_env(terminated, bool, "terminated"), per_env(truncated, bool, "truncated")

        if self.mode is AutoresetMode.NEXT_STEP:
            # The step after an ending ignores its action and only delivers the next episode's first observation.
            reward = where(self.active, reward, 0.0)
            terminated, truncated = terminated & self.active, truncated & self.active
            done = terminated | truncated
            self.first, self.active = ~self.active, ~done
        else:
            self.first = done = terminated | truncated
        self.mask = self.masks.read(obs, info, self.active if self.mode is AutoresetMode.SAME_STEP else ~done)
        if not len(ended := where(done)[0]):
            return Outcome(reward, terminated, truncated, infos, None)

        if self.mode is AutoresetMode.SAME_STEP:
            ended_obs = self._final_obs(info["final_obs"], ended)
            # Beside `final_info`, the info of an env that ended is from its reset.
            infos, info = self._info_values(info, ~done), as_info(info.get("final_info", info))
            for key, (values, given) in self._info_values(info, done).items():
                others, others_given = infos.get(key, (0, False))
                infos[key] = values + others, given | others_given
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
            reward, terminated, truncated = map(self.arrays.copy, (reward, terminated, truncated))
            self._reset_some(done)
        return Outcome(reward, terminated, truncated, infos, ending)

    def _reset_some(self, which: Array) -> None:
        options = self.reset_options | {"reset_mask": self.arrays.copy(which)}
        obs, info = two_values(self.vector.reset(options=options))
        self.obs = self._read(obs, self.size)
        if (mask := self.masks.read(obs, info, which)) is not None:
            self.mask = mask if self.mask is None else mask & self.mask  # each allows all in the other's rows

    def _read(self, obs: Any, *batch: int) -> Arrays:
        try:
            return self.observations.flatten_one(obs, self.arrays.convert, batch)
        except BadInput as error:
            raise BadInput(f"data.env: in the vector env, {error}") from error

    def _per_env(self, value: Any, dtype: Any, name: str) -> Array:
        """Return [B] values. Axes of size 1 are dropped, and a lone number counts for every env."""
        try:
            if (array := self.arrays.convert(self.arrays.convert(value, None), dtype)).shape == (self.size,):
                return array
            return array.reshape(self.size) if array.ndim else self._library.broadcast_to(array, (self.size,))
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadInput(f"data.env: {name} must hold one number for each env.") from error

    def _info_values(self, info: Mapping[str, Any], wanted: Array) -> dict[str, tuple[Array, Array]]:
        found, has_bad_cost = {}, BAD_COST in info
        for key in self.info_keys:
            if (values := info.get(key)) is not None:
                given = wanted & self.arrays.convert(info.get(f"_{key}", True), bool)
                try:
                    values = self._per_env(values, self.arrays.real, f"info[{key!r}]")
                    found[key] = self._library.where(given, values, 0.0), given
                except BadInput:
                    if key != "cost":
                        raise
                    has_bad_cost = True
        if has_bad_cost:
            problem = "data.env gave an info['cost'] that is not one number"
            if "cost" in self.asked_keys:
                raise BadInput(f"{problem}, which model.lagrangian, data.info_keys or a plug-in needs. Give the total.")
            warn_once(f"{problem}, so it counts as 0. To log the cost or to limit it, give the total.")
        return found

    def _final_obs(self, final: Any, ended: Array) -> Arrays:
        if isinstance(final, np.ndarray) and final.dtype == object:
            each = [self._read(final[index]) for index in ended.tolist()]
            return {name: self._library.stack([obs[name] for obs in each]) for name in self.obs}
        return {name: part[ended] for name, part in self._read(final, self.size).items()}

    def snapshot(self) -> list[dict[str, Any]] | None:
        vector: Any = self.vector
        if not vector.metadata.get("restorable"):
            return None
        return [to_serializable(own) | {"options": pack_options(own.get("options"))} for own in vector.call("snapshot")]

    def restore(self, snapshots: list[dict[str, Any]] | None) -> None:
        """Put each env back where it was. After a `CannotRestore` the envs need a `reset`."""
        vector: Any = self.vector
        if snapshots is None or not vector.metadata.get("restorable"):
            raise CannotRestore("an env that comes as a VectorEnv cannot be replayed")
        if len(snapshots) != self.size:
            raise CannotRestore(f"the checkpoint has {len(snapshots)} envs a rank and this run has {self.size}")
        as_arrays = partial(map_tensors, methodcaller("numpy"))
        vector.set_attr("to_restore", [as_arrays(own) | {"options": unpack(own.get("options"))} for own in snapshots])
        self.reset(seed=None)
        if problem := next(filter(None, vector.get_attr("restore_problem")), None):
            raise CannotRestore(problem)


def pack_options(options: dict[str, Any] | None) -> Any:
    """Pack a reset's options for a checkpoint, and refuse any that could not be read back."""
    try:
        unpack(packed := pack(options))
    except NotData as problem:
        raise BadInput(f"reset_options cannot hold a {problem}: use numbers, text, arrays and containers.") from None
    return packed
