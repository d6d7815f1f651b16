"""One way to step a Gymnasium vector env, whichever of the three reset modes it has."""

from collections.abc import Iterable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.core.packing import NotData, pack, unpack
from lit_ppo.core.spaces import Arrays, Layout
from lit_ppo.core.trees import map_tensors
from lit_ppo.envs.adapter import five_values, spec_of
from lit_ppo.envs.arrays import Array, NumPyArrays, TorchArrays, arrays_of, library_of
from lit_ppo.envs.infos import ALWAYS, info_of
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.vector_masks import VectorMasks
from lit_ppo.support.errors import BadInput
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

    def __init__(self, vector: VectorEnv, info_keys: Iterable[str] = ALWAYS) -> None:
        self.vector, self.info_keys = vector, tuple(info_keys)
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
        obs, info = self.vector.reset(seed=seed, **options)
        if not isinstance(info, dict):
            raise BadInput(f"data.env: a vector env's info must be a dict, not a {type(info).__name__}.")
        self.arrays = arrays = arrays_of(obs)
        self.first, self.active = arrays.full((2, self.size), True, bool)
        self._library = library_of(self.first)
        self.obs, self.mask = self.observations.flatten(obs, arrays.convert), self.masks.read(obs, info, self.active)

    def step(self, action: Arrays) -> Outcome:
        convert, where = self.arrays.convert, self._library.where
        result = self.vector.step(self.actions.unflatten(action, convert))
        obs, reward, terminated, truncated, info = five_values(result)
        self.obs = self.observations.flatten(obs, convert)
        reward, infos = convert(reward, self.arrays.real), self._info_values(info, self.active) if info else {}
        terminated, truncated = convert(terminated, bool), convert(truncated, bool)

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
            infos, info = self._info_values(info, ~done), info.get("final_info", info)  # the rest is from the reset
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
        obs, info = self.vector.reset(options=self.reset_options | {"reset_mask": self.arrays.copy(which)})
        self.obs = self.observations.flatten(obs, self.arrays.convert)
        if (mask := self.masks.read(obs, info, which)) is not None:
            self.mask = mask if self.mask is None else mask & self.mask  # each allows all in the other's rows

    def _info_values(self, info: dict[str, Any], wanted: Array) -> dict[str, tuple[Array, Array]]:
        convert, found = self.arrays.convert, {}
        for key in filter(info.__contains__, self.info_keys):
            given = wanted & convert(info.get(f"_{key}", True), bool)
            try:
                values = convert(info[key], self.arrays.real)
                found[key] = self._library.where(given, values.reshape(-1) if values.ndim else values, 0.0), given
            except (TypeError, ValueError, RuntimeError) as error:
                raise BadInput(f"data.env: info[{key!r}] must hold one number for each env.") from error
        return found

    def _final_obs(self, final: Any, ended: Array) -> Arrays:
        if isinstance(final, np.ndarray) and final.dtype == object:
            each = [self.observations.flatten(final[index], self.arrays.convert) for index in ended.tolist()]
            return {name: self._library.stack([obs[name] for obs in each]) for name in self.obs}
        return {name: part[ended] for name, part in self.observations.flatten(final, self.arrays.convert).items()}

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
