"""`data.vectorization: sync`: stepping the envs in turn, in this process."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, iterate


class SyncEnvs(SyncVectorEnv):
    """Has a leaner `step` than Gymnasium's, which costs more than cheap envs do. It skips what `Adapter` has already
    done, and has no autoreset."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        makers = [partial(envs.__getitem__, index) for index in range(len(envs))]
        super().__init__(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
        self._nested_actions = isinstance(self.single_action_space, Dict | Tuple)
        self._nested_obs = isinstance(self.single_observation_space, Dict | Tuple)

    def step(self, actions: Any) -> Any:
        each = iterate(self.action_space, actions) if self._nested_actions else actions
        results = [env.step(action) for env, action in zip(self.envs, each, strict=True)]
        self._env_obs[:], rewards, terminated, truncated, own_infos = zip(*results, strict=True)
        infos: dict[str, Any] = {}
        if any(own_infos):
            for index, info in enumerate(own_infos):
                infos = self._add_info(infos, info, index)
        if self._nested_obs:
            obs = concatenate(self.single_observation_space, self._env_obs, self._observations)
        else:
            obs = np.array(self._env_obs)
        return obs, np.array(rewards), np.array(terminated), np.array(truncated), infos
