"""One way to step a Gymnasium vector env, whichever of the three reset modes it has."""

import reprlib
from collections.abc import Iterable, Mapping
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.envs.abilities import abilities_of
from lit_ppo.envs.adapter import check_no_mask_is_lost, five_values, is_for_scoring, spec_of, two_values
from lit_ppo.envs.arrays import Array, NumPyArrays, TorchArrays, arrays_of, library_of
from lit_ppo.envs.fractions import FractionCheck
from lit_ppo.envs.infos import ALWAYS, BAD_COST, SEVERAL_AGENTS, UNDER_WAY, as_info, infos_of
from lit_ppo.envs.logs import EnvLogs
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.spaces.layout import Arrays, Layout
from lit_ppo.envs.tensor_envs import TensorEnvs
from lit_ppo.envs.vector_masks import VectorMasks
from lit_ppo.support.copies import own_copy
from lit_ppo.support.errors import BadInput
from lit_ppo.support.packing import classes_near, needs_of, pack, unpack
from lit_ppo.support.serialization import to_serializable
from lit_ppo.support.trees import map_tensors


class Ending(NamedTuple):
    """The K episodes that ended at one step."""

    envs: list[int]
    index: Array  # the same, on the env's device
    obs: Arrays  # [K, ...]: the entries of their last observations that the env showed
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

    They are tensors if the env gives tensors, and then it is given tensors too. After a reset, `under_way` lists the
    envs that could not start a new episode.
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
        self.is_mode_known = "autoreset_mode" in vector.metadata
        self.logs = EnvLogs()
        spec = spec_of(vector)
        self.observations = Layout(spec.observation, "obs")
        is_adapted = abilities_of(vector).is_checked
        self._fractions = FractionCheck(self.observations, is_on=not (is_for_scoring(vector) or is_adapted))
        self.actions = Layout(spec.action, "action")
        self.masks = VectorMasks(vector, spec.action)
        self.first = np.ones(self.size, bool)

    def set_reset_options(self, options: dict[str, Any]) -> None:
        self.reset_options = options
        if isinstance(inner := self.vector.unwrapped, TensorEnvs):  # it starts its own episodes
            inner.options = options

    def reset(self, seed: int | None) -> None:
        """Reset all envs. Gymnasium gives env i the seed `seed + i`."""
        options = {"options": own_copy(self.reset_options)} if self.reset_options else {}
        obs, info = two_values(self.vector.reset(seed=seed, **options))
        self.show(obs, info, arrays_of(obs).full((self.size,), True, bool))
        if self.mask is None and self.masks.layout.applies:
            check_no_mask_is_lost(self.vector)

    def show(self, obs: Any, info: Mapping[str, Any], first: Array) -> None:
        """Set the observation and the mask that all envs act on next."""
        self.arrays = arrays_of(obs)
        self.first, self.active = first, self.arrays.full((self.size,), True, bool)
        self._library = library_of(self.first)
        self.obs, self.mask = self.read(obs, self.size), self.masks.read(obs, info, self.active)
        self.under_way = self._library.where(info[UNDER_WAY])[0].tolist() if UNDER_WAY in info else []

    def step(self, action: Arrays) -> Outcome:
        where, per_env = self._library.where, self._per_env
        result = self.vector.step(self.actions.unflatten(action, self.arrays.convert))
        obs, reward, terminated, truncated, info = five_values(result)
        self.obs, infos = self.read(obs, self.size), self._info_values(info, self.active) if info else {}
        reward = per_env(reward, self.arrays.real, "the reward")
        terminated, truncated = per_env(terminated, bool, "terminated"), per_env(truncated, bool, "truncated")
        final = next((info[key] for key in ("final_obs", "final_observation") if info.get(key) is not None), None)
        self.logs.add(info.get("log"))
        if not self.is_mode_known:
            self._find_mode(terminated | truncated, final)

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
            ended_obs = self._final_obs(final, obs, ended)
            if "final_observation" in info:  # where ManiSkill logs
                self.logs.add(as_info(info.get("final_info")).get("episode"), ended)
            # For an env that ended, the step's info is in `final_info`, and the other entries are from its reset.
            infos, info = self._info_values(info, ~done), as_info(info.get("final_info", info))
            for key, (values, given) in self._info_values(info, done).items():
                others, others_given = infos.get(key, (0, False))
                infos[key] = values + others, given | others_given
        elif final is not None:
            raise BadInput(
                "data.env gives final observations in its info, so it resets in the same step. Set its "
                'metadata["autoreset_mode"] to AutoresetMode.SAME_STEP, and leave data.autoreset out.'
            )
        else:
            ended_obs = {name: part[ended] for name, part in self.obs.items()}
        ending = Ending(ended.tolist(), ended, ended_obs, infos_of(info, ended, self.size))
        if self.mode is AutoresetMode.DISABLED:  # a reset may clear the env's own arrays
            reward, terminated, truncated = map(self.arrays.copy, (reward, terminated, truncated))
            self._reset_some(done)
        return Outcome(reward, terminated, truncated, infos, ending)

    def _find_mode(self, done: Array, final: Any) -> None:
        """Settle an undeclared autoreset mode at the first ending. Until then, all modes give the same steps."""
        if final is not None:
            self.mode, self.is_mode_known = AutoresetMode.SAME_STEP, True
        elif done.any() and not is_for_scoring(self.vector):  # a score is only of each env's first episode
            raise BadInput(
                "data.env does not say how it resets. Set data.autoreset to same_step if the step that ends an "
                "episode returns the next one's first observation, or to next_step if the step after it does. An env "
                'can also declare that in its metadata["autoreset_mode"].'
            )

    def _reset_some(self, which: Array) -> None:
        options = own_copy(self.reset_options) | {"reset_mask": self.arrays.copy(which)}
        obs, info = two_values(self.vector.reset(options=options))
        self.obs = self.read(obs, self.size)
        self.logs.add(info.get("log"))
        if (mask := self.masks.read(obs, info, which)) is not None:
            self.mask = mask if self.mask is None else mask & self.mask  # each mask is all true in the other's rows

    def read(self, obs: Any, *batch: int, where: str = "the vector env") -> dict[str, Array]:
        try:
            flat = self.observations.flatten_one(obs, self.arrays.convert, batch)
            self._fractions.check(obs, self.arrays.convert)
        except BadInput as error:
            raise BadInput(f"data.env: in {where}, {error}") from error
        return flat

    def _per_env(self, value: Any, dtype: Any, name: str) -> Array:
        """Return [B] values. Axes of size 1 are dropped, and a lone number counts for every env."""
        try:
            if (array := self.arrays.convert(self.arrays.convert(value, None), dtype)).shape == (self.size,):
                return array
            return array.reshape(self.size) if array.ndim else self._library.broadcast_to(array, (self.size,))
        except (TypeError, ValueError, RuntimeError) as error:
            given = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is {reprlib.repr(value)}"
            hint = "" if name.startswith("info") else f" {SEVERAL_AGENTS}"
            raise BadInput(
                f"data.env: {name} must hold one number for each env ({self.size}), but {given}.{hint}"
            ) from error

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
        if has_bad_cost and "cost" in self.asked_keys:
            raise BadInput(
                "data.env gave an info['cost'] that is not one number, which model.lagrangian, data.info_keys or a "
                "plug-in needs. Give the total."
            )
        if has_bad_cost:  # so that the episodes' cost is left out of the logs, where it would pass for 0
            found[BAD_COST] = self._library.where(wanted, 1.0, 0.0), wanted
        return found

    def _final_obs(self, final: Any, obs: Any, ended: Array) -> Arrays:
        read, missing = partial(self.read, where='info["final_obs"]'), set()
        if final is None:
            return {}
        if isinstance(final, np.ndarray) and final.dtype == object:
            each = [read(final[index]) for index in ended.tolist()]
            return {name: self._library.stack([obs[name] for obs in each]) for name in self.obs}
        if isinstance(final, Mapping) and isinstance(obs, Mapping) and (missing := set(obs.keys()) - set(final.keys())):
            final = {**obs, **final}
        parts = read(final, self.size).items()
        return {name: part[ended] for name, part in parts if name not in missing and name.split("/")[0] not in missing}

    def snapshot(self) -> Any:
        vector: Any = self.vector
        if isinstance(vector, TensorEnvs):
            return vector.snapshot()
        if not abilities_of(vector).can_replay:
            return None
        return [to_serializable(own) | {"options": pack_options(own.get("options"))} for own in vector.call("snapshot")]

    def restore(self, snapshots: Any) -> None:
        """Put each env back where it was. After a `CannotRestore` the envs need a `reset`."""
        vector: Any = self.vector
        if isinstance(vector, TensorEnvs):
            self.reset(seed=None)
            vector.restore(snapshots)
            self.show(*vector.present(), self.first)
            return
        if not isinstance(snapshots, list) or not abilities_of(vector).can_replay:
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
    packed, classes = pack(options), classes_near([])
    for need in needs_of(packed):
        if need.kind not in ("class", "factory") or need.name not in classes:
            raise BadInput(f"reset_options cannot hold a {need.name}: use numbers, text, arrays and containers.")
    return packed
