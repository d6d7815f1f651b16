"""One way to step a Gymnasium vector env, whichever of the three reset modes it has."""

import reprlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.envs.action_masks import VectorMasks, check_no_mask_is_lost
from lit_ppo.envs.arrays import Array, ArrayKind, DType, Flat, arrays_of
from lit_ppo.envs.infos import (
    DEFAULT_INFO_KEYS,
    SEVERAL_AGENTS,
    UNDER_WAY,
    UNREADABLE,
    EnvLogs,
    FractionCheck,
    Info,
    Options,
    as_info,
    five_values,
    infos_of,
    observation_and_info,
)
from lit_ppo.envs.inspection import is_for_scoring, separate_envs, spec_of
from lit_ppo.envs.restore import replay_episodes, snapshots_of
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import own_copy


class Ending(NamedTuple):
    """The K episodes that ended at one step."""

    envs: list[int]
    rows: Array  # the same, on the env's device
    obs: Mapping[str, Array]  # [K, ...]: the entries of their last observations that the env showed
    infos: list[Info]

    def of(self, wanted: Array) -> "Ending | None":
        """Return those of the `wanted` envs, if there are any."""
        kept = [k for k, is_wanted in enumerate(wanted[self.envs].tolist()) if is_wanted]
        obs = {name: part[kept] for name, part in self.obs.items()}
        ending = Ending([self.envs[k] for k in kept], self.rows[kept], obs, [self.infos[k] for k in kept])
        return ending if kept else None


class Outcome(NamedTuple):
    """The result of one step, as [B] arrays that the next step may overwrite. An autoreset step has zeros."""

    reward: Array
    terminated: Array
    truncated: Array
    infos: Flat  # the values of each key that some env gave
    given: Flat  # for each of those keys, which envs gave one
    ending: Ending | None

    def of(self, wanted: Array) -> "Outcome":
        """Return the outcome as if nothing had happened in the other envs."""
        where = arrays_of(wanted).library.where
        return Outcome(
            reward=where(wanted, self.reward, 0.0),
            terminated=self.terminated & wanted,
            truncated=self.truncated & wanted,
            infos={key: where(wanted, values, 0.0) for key, values in self.infos.items()},
            given={key: given & wanted for key, given in self.given.items()},
            ending=self.ending and self.ending.of(wanted),
        )


class Stepper:
    """Steps a vector env. `obs`, `mask`, `first` and `active` describe the next step, which may overwrite `obs`.

    They are tensors if the env gives tensors, and then it is given tensors too. After a reset, `under_way` lists the
    envs that could not start a new episode.

    At most steps, `first` is the very array `no_env`, and `active` is `every_env`. Testing that takes no arithmetic.
    """

    obs: Flat
    mask: Array | None
    first: Array
    active: Array
    no_env: Array
    every_env: Array
    arrays: ArrayKind

    def __init__(self, vector: VectorEnv, info_keys: Iterable[str] = ()) -> None:
        self.vector, self.size = vector, vector.num_envs
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.logs = EnvLogs()
        spec = spec_of(vector)
        self.observations = Layout(spec.observation, "obs")
        self.actions = Layout(spec.action, "action")
        self.masks = VectorMasks(vector, spec.action)
        self.first = np.ones(self.size, bool)
        self._separate = separate_envs(vector)
        self._asked_keys = tuple(info_keys)
        self._info_keys = tuple(dict.fromkeys([*self._asked_keys, *DEFAULT_INFO_KEYS]))
        self._is_mode_known = "autoreset_mode" in vector.metadata
        self._reset_options: Options = {}
        # What comes straight from our own vector envs needs no conversion.
        self._is_exact = self._separate is vector and self.observations.keeps_dtypes
        self._fractions = FractionCheck(self.observations, not (is_for_scoring(vector) or self._separate))

    def step(self, action: Flat) -> Outcome:
        arrays, active = self.arrays, self.active
        result = self.vector.step(self.actions.unflatten(action, arrays.convert))
        obs, reward, terminated, truncated, info = five_values(result)
        self.obs = self.read(obs, self.size)
        infos, given = self._info_values(info, active) if info else ({}, {})
        if not self._is_exact:
            reward = self._per_env(reward, arrays.real, "the reward")
            terminated = self._per_env(terminated, bool, "terminated")
            truncated = self._per_env(truncated, bool, "truncated")
        if "log" in info:
            self.logs.add(info["log"])
        if not self._is_mode_known:
            self._find_mode(terminated | truncated, _final_in(info))

        self.first, self.active = self.no_env, self.every_env
        if active is not self.every_env:
            # Under next-step autoreset, the step after an ending ignores its action and only delivers an observation.
            reward = arrays.library.where(active, reward, 0.0)
            terminated, truncated = terminated & active, truncated & active
            self.first = ~active
        done = terminated | truncated
        if not len(ended := arrays.indices(done)):
            self.mask = self.masks.read(obs, info, self.every_env)
            return Outcome(reward, terminated, truncated, infos, given, None)

        if self.mode is AutoresetMode.NEXT_STEP:
            self.active = ~done
        else:
            self.first = done
        self.mask = self.masks.read(obs, info, ~done if self.mode is AutoresetMode.DISABLED else self.active)
        final = _final_in(info)
        if self.mode is AutoresetMode.SAME_STEP:
            ended_obs = self._final_obs(final, obs, ended)
            final_info = as_info(info.get("final_info", info))
            if "final_observation" in info and "final_info" in info:  # where ManiSkill logs
                self.logs.add(final_info.get("episode"), ended)
            infos, given = self._same_step_info_values(info, final_info, done)
            info = final_info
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
        return Outcome(reward, terminated, truncated, infos, given, ending)

    def set_reset_options(self, options: Options) -> None:
        self._reset_options = options
        if isinstance(inner := self.vector.unwrapped, TensorVectorEnv):  # it starts its own episodes
            inner.start_episodes_with(options)

    def reset(self, seed: list[int] | int | None) -> None:
        """Reset all envs. Given one seed, Gymnasium gives env i `seed + i`."""
        options = {"options": own_copy(self._reset_options)} if self._reset_options else {}
        obs, info = observation_and_info(self.vector.reset(seed=seed, **options))  # type: ignore[arg-type]  # it takes a list too
        self.show(obs, info, arrays_of(obs).full((self.size,), True, bool))
        if self.mask is None and self.masks.layout.applies:
            check_no_mask_is_lost(self.vector)

    def show(self, obs: Any, info: Info, first: Array) -> None:
        """Set the observation and the mask that all envs act on next."""
        self.arrays = arrays_of(obs)
        self.first = first
        self.no_env = self.arrays.zeros((self.size,), bool)
        self.active = self.every_env = ~self.no_env
        self.obs = self.read(obs, self.size)
        self.mask = self.masks.read(obs, info, self.active)
        self.under_way = self.arrays.library.where(info[UNDER_WAY])[0].tolist() if UNDER_WAY in info else []

    def let_wait(self, waiting: Array) -> None:
        """Step these envs no further, if they can be spared that. Each has just been reset."""
        if self._separate:
            self._separate.call_each("sit_out", [(is_waiting,) for is_waiting in waiting.tolist()])

    def stop_waiting(self) -> None:
        """Go on once every env waits. They are then all at the start of an episode."""
        if self._separate:
            self.let_wait(~self.active)
            self.first = self.arrays.copy(self.active)
        else:
            self.reset(seed=None)

    def read(self, obs: Any, *batch: int, where: str = "the vector env") -> Flat:
        """Return a batch of observations by path, or refuse it."""
        if self._is_exact:
            return self.observations.entries(obs)
        try:
            flat: Flat = {**self.observations.flatten_one(obs, self.arrays.convert, batch)}
            self._fractions.check(obs, self.arrays.convert)
        except BadInput as error:
            raise BadInput(f"data.env: in {where}, {error}") from error
        return flat

    def snapshot(self) -> dict[str, Any] | list[dict[str, Any]] | None:
        return self.vector.snapshot() if isinstance(self.vector, TensorVectorEnv) else snapshots_of(self.vector)

    def restore(self, snapshot: Any, first: list[bool]) -> None:
        """Put each env back where it was. After a `CannotRestore` the envs need a `reset`."""
        if isinstance(self.vector, TensorVectorEnv):
            self.reset(seed=None)
            self.show(*self.vector.restore(snapshot), self.first)
        else:
            replay_episodes(self.vector, snapshot, partial(self.reset, seed=None))
        self.first = self.arrays.convert(np.array(first), bool)

    def _find_mode(self, done: Array, final: Any) -> None:
        """Settle an undeclared autoreset mode at the first ending. Until then, all modes give the same steps."""
        if final is not None:
            self.mode, self._is_mode_known = AutoresetMode.SAME_STEP, True
        elif done.any() and not is_for_scoring(self.vector):  # a score is only of each env's first episode
            raise BadInput(
                "data.env does not say how it resets. Set data.autoreset to same_step if the step that ends an "
                "episode returns the next one's first observation, or to next_step if the step after it does. An env "
                'can also declare that in its metadata["autoreset_mode"].'
            )

    def _reset_some(self, which: Array) -> None:
        options = own_copy(self._reset_options) | {"reset_mask": self.arrays.copy(which)}
        obs, info = observation_and_info(self.vector.reset(options=options))
        self.obs = self.read(obs, self.size)
        self.logs.add(info.get("log"))
        if (mask := self.masks.read(obs, info, which)) is not None:
            self.mask = mask if self.mask is None else mask & self.mask  # each mask is all true in the other's rows

    def _per_env(self, value: Any, dtype: DType, name: str) -> Array:
        """Return [B] values. Axes of size 1 are dropped, and a lone number counts for every env."""
        try:
            array = self.arrays.convert(self.arrays.convert(value, None), dtype)
            if array.shape == (self.size,):
                return array
            return array.reshape(self.size) if array.ndim else self.arrays.library.broadcast_to(array, (self.size,))
        except (TypeError, ValueError, RuntimeError) as error:
            given = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is {reprlib.repr(value)}"
            hint = "" if name.startswith("info") else f" {SEVERAL_AGENTS}"
            raise BadInput(
                f"data.env: {name} must hold one number for each env ({self.size}), but {given}.{hint}"
            ) from error

    def _info_values(self, info: Info, wanted: Array) -> tuple[Flat, Flat]:
        """Return the `wanted` envs' values of the recorded keys, and which of them gave one."""
        where = self.arrays.library.where
        values: Flat = {}
        given: Flat = {}
        unreadable = [key for key, flag in UNREADABLE.items() if flag in info]
        for key in self._info_keys:
            if info.get(key) is None:
                continue
            try:
                numbers = self._per_env(info[key], self.arrays.real, f"info[{key!r}]")
            except BadInput:
                if key not in UNREADABLE:
                    raise
                unreadable.append(key)
            else:
                given[key] = wanted & self.arrays.convert(info.get(f"_{key}", True), bool)
                values[key] = where(given[key], numbers, 0.0)
        for key in unreadable:
            if key in self._asked_keys:
                raise BadInput(
                    f"data.env gave an info[{key!r}] that is not one number, which model.lagrangian, "
                    "data.info_keys or a plug-in needs. Give the total."
                )
            # So that the key is left out of these episodes' records, where it would pass for 0.
            values[UNREADABLE[key]] = self.arrays.convert(wanted, self.arrays.real)
            given[UNREADABLE[key]] = wanted
        return values, given

    def _same_step_info_values(self, info: Info, final_info: Info, done: Array) -> tuple[Flat, Flat]:
        """For an env that ended, the step's info is `final_info`, and `info` is from its reset."""
        values, given = self._info_values(info, ~done)
        final_values, final_given = self._info_values(final_info, done)
        for key, part in final_values.items():
            values[key] = part + values.get(key, 0)
            given[key] = final_given[key] | given.get(key, False)
        return values, given

    def _final_obs(self, final: Any, obs: Any, ended: Array) -> Flat:
        """Return the entries of the final observations that a same-step autoreset shows."""
        if final is None:
            return {}
        read = partial(self.read, where='info["final_obs"]')
        if isinstance(final, np.ndarray) and final.dtype == object:
            each = [read(final[index]) for index in ended.tolist()]
            return {name: self.arrays.library.stack([flat[name] for flat in each]) for name in self.obs}
        missing = set(obs.keys()) - set(final.keys()) if isinstance(final, Mapping) and isinstance(obs, Mapping) else ()
        parts = read({**obs, **final} if missing else final, self.size).items()
        return {name: part[ended] for name, part in parts if name not in missing and name.split("/")[0] not in missing}


def _final_in(info: Info) -> Any:
    """Return the final observations of a same-step autoreset, under either of their names, or None."""
    return info.get("final_observation") if info.get("final_obs") is None else info["final_obs"]
