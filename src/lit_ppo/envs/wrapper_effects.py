"""What wrappers do to what passes through them: which ones a policy depends on, and which ones rescale the reward."""

import re
from collections.abc import Callable
from copy import deepcopy
from itertools import chain, pairwise
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorRewardWrapper

from lit_ppo.envs.abilities import abilities_of, separate_envs
from lit_ppo.envs.layers import AnyEnv, GymEnv, indices_of, layers_of
from lit_ppo.envs.patches import replace_method
from lit_ppo.envs.wrapper_state import Stateful, StatefulWrappers, has_state, wrapper_of
from lit_ppo.support.errors import BadInput

NORMALISERS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
CLIPPERS = (wrappers.ClipReward, wrappers.vector.ClipReward)
REWARD_WRAPPERS = (gym.RewardWrapper, VectorRewardWrapper)
# A normaliser that needs to see episodes end is a plain wrapper, as Gymnasium's is, so only its name tells.
NORMALISER_NAME = re.compile(r"(?!.*Obs)(?=.*(Reward|Return)).*(Norm|Scal|Standard).*")
FIRST_STEPS, THEN_EVERY = 32, 50  # which steps are watched, since a wrapper may only begin to act after a warm-up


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
    if abilities_of(envs).can_replay:
        return separate_envs(envs).call("wrappers_needed")[0]
    return Watch(envs).needed()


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
        self._idle = {name: outer for name, outer in outers.items() if isinstance(outer, gym.Wrapper)}
        self._steps = 0

    def is_due(self) -> bool:
        """Count a step, and return whether to watch it."""
        self._steps += 1
        return bool(self._idle) and (self._steps <= FIRST_STEPS or self._steps % THEN_EVERY == 0)

    def needed(self) -> list[str]:
        return [name for name in self._layers if not (self._steps and name in self._idle)]

    def step(self, action: Any) -> tuple:
        """Step the env, and compare what goes into and comes out of each wrapper."""
        taps = {name: (Tap(outer), Tap(self._layers[name])) for name, outer in self._idle.items()}
        try:
            result = self._env.step(action)
        finally:
            for tap in reversed([*chain(*taps.values())]):
                tap.remove()
        self._idle = {name: self._idle[name] for name, pair in taps.items() if pair[0].has_seen_as(pair[1])}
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
