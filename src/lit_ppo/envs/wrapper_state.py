"""Saving, loading and freezing the state that wrappers and envs keep from one episode to the next."""

import io
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import VectorEnv

from lit_ppo.envs.abilities import abilities_of, separate_envs
from lit_ppo.envs.adapter import users_own
from lit_ppo.envs.layers import AnyEnv, indices_of, layers_of
from lit_ppo.envs.patches import replace_method
from lit_ppo.support.errors import BadInput
from lit_ppo.support.packing import Need, NotData, classes_near, first_obstacle, needs_of, pack, unpack
from lit_ppo.support.user_state import cannot_resume

# Gymnasium's normalisers have no `state_dict`, so these attributes stand for it.
STATISTICS = {
    wrappers.NormalizeObservation: ("obs_rms",),
    wrappers.NormalizeReward: ("return_rms", "discounted_reward"),
    wrappers.vector.NormalizeObservation: ("obs_rms",),
    wrappers.vector.NormalizeReward: ("return_rms",),
}

# The state of the env itself is for a resume only. It is no part of the policy, so evaluation does not get it.
OWN_STATE, STEP_COUNTER = "data.env", "data.env's common_step_counter"
# One env's state, by wrapper. Each is an array of bytes, which leaves a worker and enters a checkpoint unchanged.
States = dict[str, np.ndarray]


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
    if abilities_of(envs).can_replay:
        return list(separate_envs(envs).call("save_wrappers"))
    return [stateful.save() for stateful in _of_each_env(envs)]


def load_states(envs: VectorEnv, states: list[States]) -> None:
    """Give each env one of the states, and go round them again if there are more envs."""
    arrays = cycle({name: np.asarray(state) for name, state in saved.items()} for saved in states)
    if abilities_of(envs).can_replay:
        separate_envs(envs).call_each("load_wrappers", [(next(arrays),) for _ in range(envs.num_envs)])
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
    is_separate = isinstance(env, VectorEnv) and abilities_of(env).can_replay
    present = separate_envs(env).call("wrapper_names")[0] if is_separate else StatefulWrappers(env).by_name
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
