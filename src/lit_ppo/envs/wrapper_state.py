"""The state that wrappers and envs keep between episodes: saving, loading and freezing it, and telling what it does."""

import io
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, pairwise
from typing import Any, Protocol, SupportsFloat, TypeGuard

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorRewardWrapper

from lit_ppo.envs.inspection import AnyEnv, GymEnv, indices_of, layers_of, replace_method, separate_envs, users_own
from lit_ppo.support.errors import BadInput
from lit_ppo.support.packing import Need, NotData, classes_near, first_obstacle, needs_of, pack, unpack
from lit_ppo.support.user_state import cannot_resume

# Gymnasium's normalisers have no `state_dict`, so these attributes stand for it.
STATISTICS = {
    gym.wrappers.NormalizeObservation: ("obs_rms",),
    gym.wrappers.NormalizeReward: ("return_rms", "discounted_reward"),
    gym.wrappers.vector.NormalizeObservation: ("obs_rms",),
    gym.wrappers.vector.NormalizeReward: ("return_rms",),
}

# The state of the env itself is for a resume only. It is no part of the policy, so evaluation does not get it.
OWN_STATE, STEP_COUNTER = "data.env", "data.env's common_step_counter"
# One env's state, by wrapper. Each is an array of bytes, which leaves a worker and enters a checkpoint unchanged.
States = dict[str, np.ndarray]

NORMALISERS = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
CLIPPERS = (gym.wrappers.ClipReward, gym.wrappers.vector.ClipReward)
REWARD_WRAPPERS = (gym.RewardWrapper, VectorRewardWrapper)
# A normaliser that needs to see episodes end is a plain wrapper, as Gymnasium's is, so only its name tells.
NORMALISER_NAME = re.compile(r"(?!.*Obs)(?=.*(Reward|Return)).*(Norm|Scal|Standard).*")
FIRST_STEPS, THEN_EVERY = 32, 50  # which steps are watched, since a wrapper may only begin to act after a warm-up


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@dataclass
class Statistics:
    """Gives `state_dict` and `load_state_dict` to an object that has neither, such as Gymnasium's normalisers."""

    wrapper: Any  # or a simulator
    names: tuple[str, ...]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.wrapper, name) for name in self.names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self.wrapper, name, value)


class StatefulWrappers:
    """Holds the env and its wrappers, if they have state. They go by class name, so adding others breaks no match."""

    def __init__(self, env: AnyEnv, index: int = 0) -> None:
        self.by_name: dict[str, Stateful] = {}
        *layers, innermost = layers_of(env, index)
        for layer in layers:
            name = type(layer).__name__
            name = f"{name} {len(self.by_name) + 1}" if name in self.by_name else name
            if has_state(layer):
                self.by_name[name] = layer
            elif names := next((names for cls, names in STATISTICS.items() if isinstance(layer, cls)), None):
                self.by_name[name] = Statistics(layer, names)
        self.wrappers = dict(self.by_name)
        simulator = users_own(innermost)
        core = getattr(simulator, "unwrapped", simulator)
        if (holder := next(filter(has_state, (simulator, core)), None)) is not None:
            self.by_name[OWN_STATE] = holder
        if "common_step_counter" in getattr(core, "__dict__", ()):  # mjlab's and Isaac Lab's curricula go by it
            self.by_name[STEP_COUNTER] = Statistics(core, ("common_step_counter",))

    def copy(self) -> dict[str, Any]:
        """Return the present state, quickly enough to do at each reset. `encode` converts it for saving."""
        states = ((name, _state_or_none(holder)) for name, holder in self.by_name.items())
        return {name: pack(state) for name, state in states if state is not None}

    def save(self) -> States:
        packed = {name: pack(holder.state_dict()) for name, holder in self.by_name.items()}
        for name, state in packed.items():
            # An object of another class is restored in place, so only what holds no data is an obstacle.
            in_place: set[Need] = {need for need in needs_of(state) if need.kind in ("class", "factory", "kept")}
            if obstacle := first_obstacle(state, (), in_place):
                raise BadInput(f"{cannot_resume(f'The state_dict of {name}', obstacle)} Use numbers, text and arrays.")
        return encode(packed)

    def load(self, states: States) -> None:
        for name, holder in self.by_name.items():
            if name in states:
                try:
                    state = unpack(from_bytes(states[name]), _state_or_none(holder), classes=classes_near([holder]))
                except NotData as problem:
                    raise BadInput(
                        f"The state of {name} cannot be restored: its {problem} cannot be rebuilt."
                    ) from None
                holder.load_state_dict(state)


def has_state(layer: object) -> TypeGuard[Stateful]:
    """Return whether it offers its state. The methods that it has just for being a torch module do not count."""
    method = getattr(type(layer), "state_dict", torch.nn.Module.state_dict)
    return method is not torch.nn.Module.state_dict and hasattr(type(layer), "load_state_dict")


def wrapper_of(holder: Stateful) -> Any:
    return holder.wrapper if isinstance(holder, Statistics) else holder


def of_wrappers(states: States) -> States:
    return {name: state for name, state in states.items() if name not in (OWN_STATE, STEP_COUNTER)}


def encode(packed: dict[str, Any]) -> States:
    return {name: as_bytes(state) for name, state in packed.items()}


def save_states(envs: VectorEnv) -> list[States]:
    """Return the state of each env's wrappers. A `VectorEnv` that is not made of single envs has one for all."""
    if separate := separate_envs(envs):
        return list(separate.call("save_wrappers"))
    return [stateful.save() for stateful in _of_each_env(envs)]


def load_states(envs: VectorEnv, states: list[States]) -> None:
    """Give each env one of the states, and go round them again if there are more envs."""
    arrays = cycle({name: np.asarray(state) for name, state in saved.items()} for saved in states)
    if separate := separate_envs(envs):
        separate.call_each("load_wrappers", [(next(arrays),) for _ in range(envs.num_envs)])
    else:
        for stateful in _of_each_env(envs):
            stateful.load(next(arrays))


def freeze(env: AnyEnv, states: States) -> AnyEnv:
    """Give the env's wrappers these states, and keep them there. Return the env, so that this can be a wrapper."""
    for stateful in _of_each_env(env):
        for name in filter(states.__contains__, stateful.by_name):
            holder = stateful.by_name[name]
            load = partial(stateful.load, {name: states[name]})
            if "update_running_mean" in dir(wrapper := wrapper_of(holder)):
                load()
                wrapper.update_running_mean = False
            else:
                Frozen(holder, load)
    return env


def lacking(names: Iterable[str], env: AnyEnv) -> str:
    """Join those of the wrappers' names that this env or vector env does not have."""
    present = separate.call("wrapper_names")[0] if (separate := separate_envs(env)) else StatefulWrappers(env).by_name
    return " and ".join(name for name in names if name not in present)


def as_bytes(packed: Any) -> np.ndarray:
    torch.save(packed, buffer := io.BytesIO())
    return np.frombuffer(buffer.getvalue(), np.uint8)


def from_bytes(content: np.ndarray | torch.Tensor) -> Any:
    return torch.load(io.BytesIO(np.asarray(content).tobytes()), weights_only=True)


def _of_each_env(env: AnyEnv) -> list[StatefulWrappers]:
    return [StatefulWrappers(env, index) for index in indices_of(env)]


def _state_or_none(wrapper: Stateful) -> dict[str, Any] | None:
    with suppress(AttributeError):  # it may make some attributes at its first reset
        return wrapper.state_dict()
    return None


class Frozen:
    """Replaces a wrapper's `reset` and `step` with ones that first undo any change to its state.

    An entry that a reset overwrites, such as the episode's step count, must go on changing. The first reset is made
    twice to find those, since they come out the same from a new wrapper and from the saved state.
    """

    def __init__(self, holder: Stateful, load: Callable[[], None]) -> None:
        self.wrapper, self._load = holder, load
        wrapper = wrapper_of(holder)
        self._reset, self._step = partial(type(wrapper).reset, wrapper), partial(type(wrapper).step, wrapper)
        self._lasting: dict[str, Any] | None = None
        replace_method(wrapper, "reset", self.reset)
        replace_method(wrapper, "step", self.step)

    def reset(self, *args: Any, **kwargs: Any) -> tuple:
        if self._lasting is not None:
            self._undo()
            return self._reset(*args, **kwargs)
        self._reset(*args, **kwargs)
        new = self._entries()
        self._load()
        saved = deepcopy(self.wrapper.state_dict())
        result = self._reset(*args, **kwargs)
        now = self._entries()
        self._lasting = {key: saved[key] for key in saved if new.get(key) != now.get(key)}
        return result

    def step(self, action: Any) -> tuple:
        self._undo()
        return self._step(action)

    def _entries(self) -> dict[str, bytes]:
        return {key: as_bytes(pack(value)).tobytes() for key, value in self.wrapper.state_dict().items()}

    def _undo(self) -> None:
        self.wrapper.load_state_dict({**self.wrapper.state_dict(), **deepcopy(self._lasting or {})})


def with_raw_rewards(env: AnyEnv) -> AnyEnv:
    """Make the env's steps skip the wrappers that normalise or clip the reward, and return it.

    A wrapper that changes the reward by a fixed rule stays, since it may define the task, unless it is given the
    normalised reward.
    """
    for index in indices_of(env):
        is_normalised = False
        for layer in reversed([*layers_of(env, index)]):
            is_normalised |= (normalises := _normalises_reward(layer))
            if normalises or isinstance(layer, CLIPPERS) or (is_normalised and isinstance(layer, REWARD_WRAPPERS)):
                replace_method(layer, "step", layer.env.step)
    return env


def _normalises_reward(layer: AnyEnv) -> bool:
    if isinstance(layer, NORMALISERS):
        return True
    if not has_state(layer) or not hasattr(layer, "env"):
        return False
    if isinstance(layer, gym.RewardWrapper):
        return not _turns_reward_round(layer.reward, layer)  # which would define another task
    return isinstance(layer, VectorRewardWrapper) or bool(NORMALISER_NAME.fullmatch(type(layer).__name__))


def _turns_reward_round(pay: Callable[[float], SupportsFloat], wrapper: Stateful) -> bool:
    state, paid = deepcopy(wrapper.state_dict()), []
    for reward in (-1.0, 1.0):
        paid.append(float(pay(reward)))
        wrapper.load_state_dict(deepcopy(state))
    return paid[0] > paid[1]


def check_nothing_is_hidden(envs: VectorEnv) -> None:
    """Refuse state inside a user's own `AsyncVectorEnv`, which can be neither saved nor frozen from outside."""
    if isinstance(inner := envs.unwrapped, AsyncVectorEnv):
        for name in ("obs_rms", "return_rms", "load_state_dict"):
            if any(inner.call("has_wrapper_attr", name)):
                raise BadInput(
                    f"data.env is an AsyncVectorEnv whose envs keep state ({name}), which could not be saved. Return "
                    "one env, and set data.vectorization to async."
                )


def wrappers_needed(envs: VectorEnv) -> list[str]:
    """Name the wrappers with state that change what a policy sees or does, so that it cannot act without them."""
    return separate.call("wrappers_needed")[0] if (separate := separate_envs(envs)) else Watch(envs).needed()


class Watch:
    """Finds the wrappers with state that pass observations and actions on unchanged, such as a curriculum."""

    def __init__(self, env: GymEnv) -> None:
        self._env = env
        layers = {name: wrapper_of(holder) for name, holder in StatefulWrappers(env).wrappers.items()}
        self._layers = {
            name: layer for name, layer in layers.items() if not isinstance(layer, NORMALISERS + REWARD_WRAPPERS)
        }
        outer_of = {id(inner): outer for outer, inner in pairwise(layers_of(env))}
        # The wrappers that have changed nothing so far, each with the one around it.
        outers = {name: outer_of.get(id(layer)) for name, layer in self._layers.items()}
        self.idle = {name: outer for name, outer in outers.items() if isinstance(outer, gym.Wrapper)}
        self._steps = 0

    def is_due(self) -> bool:
        """Count a step, and return whether to watch it."""
        self._steps += 1
        return bool(self.idle) and (self._steps <= FIRST_STEPS or self._steps % THEN_EVERY == 0)

    def needed(self) -> list[str]:
        return [name for name in self._layers if not (self._steps and name in self.idle)]

    def step(self, action: Any) -> tuple:
        """Step the env, and compare what goes into and comes out of each wrapper."""
        taps = {name: (Tap(outer), Tap(self._layers[name])) for name, outer in self.idle.items()}
        try:
            result = self._env.step(action)
        finally:
            for tap in reversed([*chain(*taps.values())]):
                tap.remove()
        self.idle = {name: self.idle[name] for name, pair in taps.items() if pair[0].has_seen_as(pair[1])}
        return result


class Tap:
    """Stands in for the env inside a wrapper, and records the actions and observations that pass."""

    def __init__(self, wrapper: gym.Wrapper) -> None:
        vars(self).update(_wrapper=wrapper, _env=wrapper.env, _passed=[])  # `__setattr__` goes to the env
        wrapper.env = self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def step(self, action: Any) -> tuple:
        self._passed.append(deepcopy(action))
        result = self._env.step(action)
        self._passed.append(deepcopy(result[0]))
        return result

    def has_seen_as(self, other: "Tap") -> bool:
        return data_equivalence(tuple(self._passed), tuple(other._passed), exact=True)

    def remove(self) -> None:
        self._wrapper.env = self._env
