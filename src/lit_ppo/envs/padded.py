"""The wrappers that pad Sequence, Graph, OneOf and Text observations, as `envs/spaces/padded_spaces.py` describes."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from lit_ppo.envs.adapter import five_values
from lit_ppo.envs.infos import BatchStepResult, Options, ResetResult, StepResult
from lit_ppo.envs.layers import GymEnv, space_of
from lit_ppo.envs.spaces.layout import Layout, children, without
from lit_ppo.envs.spaces.padded_spaces import padded_space
from lit_ppo.envs.spaces.padding import Pad, padder, row_of
from lit_ppo.envs.spaces.words import is_words
from lit_ppo.support.errors import BadInput


def with_padding(env: GymEnv, max_items: int | None, hides_text: bool = False) -> GymEnv:
    """Wrap an env or a vector env if its observations need padding."""
    if (given := space_of(env, "observation")) is None:  # it is refused later
        return env
    if isinstance(env, gym.Env) and (fixed := fixed_texts(given)):
        rest = Dict([(key, child) for key, child in children(given) if key not in fixed])
        if rest and padder(padded_space(rest, max_items)) is None:
            return env if hides_text else FixedTexts(env, fixed)
    space = padded_space(given, max_items)
    if (pad := padder(space)) is None:
        return env
    space = without(is_words, space) if hides_text else space
    return PaddedEnvs(env, space, pad) if isinstance(env, VectorEnv) else PaddedEnv(env, space, pad)


class PaddedEnv(gym.Wrapper):
    """Passes on all but the observation as it comes, so that `Adapter` still sees a cost or a malformed result."""

    def __init__(self, env: gym.Env, space: gym.Space, pad: Pad) -> None:
        super().__init__(env)
        self.observation_space, self._pad = space, pad

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        return _with_first(self._pad, self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> StepResult:
        return _with_first(self._pad, self.env.step(action))


class PaddedEnvs(VectorWrapper):
    """Pads each env's observation. As in Gymnasium, a batch of such values is a tuple with one for each env."""

    def __init__(self, envs: VectorEnv, space: gym.Space, pad: Pad) -> None:
        super().__init__(envs)
        self._layout, self._pad = Layout(space, "obs"), pad
        self.single_observation_space = self._layout.space
        self.observation_space = batch_space(self._layout.space, envs.num_envs)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        return _with_first(self._pad_batch, self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> BatchStepResult:
        obs, reward, terminated, truncated, info = five_values(_with_first(self._pad_batch, self.env.step(actions)))
        if (final := info.get("final_obs")) is not None:
            padded = (None if last is None else self._pad(last) for last in final)
            info = info | {"final_obs": np.fromiter(padded, object)}
        return obs, reward, terminated, truncated, info

    def _pad_batch(self, batch: Any) -> Any:
        each = [self._pad(row_of(self._layout.space, batch, env)) for env in range(self.num_envs)]
        return self._layout.unflatten(self._layout.stack(each))


def _with_first(pad: Pad, result: Any) -> Any:
    return (pad(result[0]), *result[1:]) if isinstance(result, (tuple, list)) and len(result) > 1 else result


def fixed_texts(space: gym.Space) -> list[str]:
    """Return the keys of a Dict's texts that have only one value, as most of MiniGrid's missions have.

    Encoding them would only cost time. BabyAI's space declares no placeholders either, but holds any text.
    """
    entries: Iterable[tuple[str, Any]] = space.items() if isinstance(space, Dict) else ()
    missions = {key: text for key, text in entries if getattr(text, "ordered_placeholders", ()) is None}
    return [key for key, mission in missions.items() if not mission.contains(f"{mission.mission_func()} and more")]


class FixedTexts(gym.Wrapper):
    """Refuses such a text if it changes between episodes after all, since the policy would not see that."""

    def __init__(self, env: gym.Env, keys: list[str]) -> None:
        super().__init__(env)
        self._keys = keys
        self._seen: dict[str, str] = {}

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        result = self.env.reset(seed=seed, options=options)
        obs = result[0] if isinstance(result, tuple) and isinstance(result[0], dict) else {}
        for key in obs.keys() & self._keys:
            if obs[key] != self._seen.setdefault(key, obs[key]):
                raise BadInput(
                    f"data.env gives both {self._seen[key]!r} and {obs[key]!r} as its {key!r}, but its space holds "
                    "one text alone. Give its MissionSpace ordered_placeholders, or declare it as a Text."
                )
        return result
