"""The wrappers that pad Sequence, Graph, OneOf and Text observations, as `envs/spaces/padded_spaces.py` describes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from lit_ppo.envs.fixed_texts import FixedTexts, fixed_texts
from lit_ppo.envs.spaces.layout import Layout, without
from lit_ppo.envs.spaces.padded_spaces import padded_space
from lit_ppo.envs.spaces.padding import Pad, padder, row_of
from lit_ppo.envs.spaces.words import is_words


def with_padding(env: Any, max_items: int | None, hides_text: bool = False) -> Any:
    """Wrap an env or a vector env if its observations need padding."""
    is_vector = isinstance(env, VectorEnv)
    given = getattr(env, "single_observation_space" if is_vector else "observation_space", None)
    if not is_vector and (fixed := fixed_texts(given)):
        rest = Dict([(key, child) for key, child in given.items() if key not in fixed])  # type: ignore[union-attr]
        if rest and padder(padded_space(rest, max_items)) is None:
            return env if hides_text else FixedTexts(env, fixed)
    space = padded_space(given, max_items)
    if (pad := padder(space)) is None:
        return env
    if hides_text:
        space = without(is_words, space)
    return PaddedEnvs(env, space, pad) if is_vector else PaddedEnv(env, space, pad)


class PaddedEnv(gym.Wrapper):
    """Passes on all but the observation as it comes, so that `Adapter` still sees a cost or a malformed result."""

    def __init__(self, env: gym.Env, space: gym.Space, pad: Pad) -> None:
        super().__init__(env)
        self.observation_space, self._pad = space, pad

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return _with_first(self._pad, self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return _with_first(self._pad, self.env.step(action))


class PaddedEnvs(VectorWrapper):
    """Pads each env's observation. As in Gymnasium, a batch of such values is a tuple with one for each env."""

    def __init__(self, envs: VectorEnv, space: gym.Space, pad: Pad) -> None:
        super().__init__(envs)
        self._layout, self._pad = Layout(space, "obs"), pad
        self.single_observation_space = self._layout.space
        self.observation_space = batch_space(self._layout.space, envs.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return _with_first(self._pad_batch, self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> Any:
        *result, info = _with_first(self._pad_batch, self.env.step(actions))
        if (final := info.get("final_obs")) is not None:
            info = info | {"final_obs": np.fromiter((own if own is None else self._pad(own) for own in final), object)}
        return *result, info

    def _pad_batch(self, batch: Any) -> Any:
        each = [self._pad(row_of(self._layout.space, batch, env)) for env in range(self.num_envs)]
        return self._layout.unflatten(self._layout.stack(each))


def _with_first(pad: Pad, result: Any) -> Any:
    return (pad(result[0]), *result[1:]) if isinstance(result, (tuple, list)) and len(result) > 1 else result
