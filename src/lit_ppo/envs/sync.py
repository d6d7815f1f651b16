"""`data.vectorization: sync`: converting each env's results to what can be stacked, and stepping the envs in turn."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from lit_ppo.envs.action_masks import check_no_mask_is_lost
from lit_ppo.envs.infos import (
    LAST_INFO,
    BatchStepResult,
    FractionCheck,
    Info,
    Options,
    ResetResult,
    StepResult,
    five_values,
    numbers_in,
    observation_and_info,
    one_flag,
    one_number,
    with_default_info_keys,
)
from lit_ppo.envs.inspection import is_for_scoring, name_of, users_own
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.envs.spaces.masks import MASK_KEY, MASK_METHOD, MASK_SOURCE_KEY, MaskLayout
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.imports import contained, describe_exit
from lit_ppo.support.trees import own_copy


class Adapter(gym.Wrapper):
    """Converts an env's results to what a vector env can stack.

    The observation gets its space's dtypes. The reward and each info key become one number, the
    action mask becomes flat, and an episode's last info is passed on as one object.
    """

    def __init__(self, env: gym.Env, index: int, info_keys: Iterable[str] = ()) -> None:
        super().__init__(env)
        self.index = index
        self.info_keys = tuple(with_default_info_keys(dict.fromkeys(info_keys, "last")))
        self.title = f"Env {index} of data.env ({name_of(env)})"
        self.observations = Layout(env.observation_space, "obs")
        self.observation_space = self.observations.space
        self._shape, self._dtype = self.observation_space.shape, self.observation_space.dtype
        self.masks = MaskLayout(env.action_space, (env.metadata or {}).get(MASK_SOURCE_KEY))
        self.has_mask_method = self.masks.applies and env.has_wrapper_attr(MASK_METHOD)
        self._fractions = FractionCheck(self.observations, is_on=not is_for_scoring(env))

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        # A vector env's partial reset passes on {}, which an env may take for real options.
        options = own_copy(options) if options else None
        if seed is not None:  # for envs that sample their own spaces, or forget `super().reset(seed=seed)`
            inner = self.env.unwrapped
            for offset, name in enumerate(("observation_space", "action_space"), start=1):
                if isinstance(space := getattr(inner, name, None), gym.Space):
                    space.seed(seed + offset * 2**32)
            if isinstance(inner.np_random, np.random.Generator):
                gym.Env.reset(inner, seed=seed)
        with contained(self.title):
            obs, info = observation_and_info(self.env.reset(seed=seed, options=options))
        mask = self.mask(obs, info)
        if not mask and self.masks.applies:
            check_no_mask_is_lost(self.env)
        return self.cast(obs), mask

    def step(self, action: Any) -> StepResult:
        try:
            result = self.env.step(action)
        except SystemExit as stop:
            raise TrainingError(describe_exit(self.title, stop)) from None
        except Exception as error:
            error.add_note(f"Raised in the step of env {self.index}.")
            raise
        obs, reward, terminated, truncated, info = five_values(result)
        passed = numbers_in(info, self.info_keys, self.index) if info else {}
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = one_flag(terminated, "terminated flag", self.index)
            truncated = one_flag(truncated, "truncated flag", self.index)
        if terminated or truncated:
            passed[LAST_INFO] = (dict(info),)
        elif self.masks.applies and (info or self.has_mask_method or type(obs) is not np.ndarray):
            passed |= self.mask(obs, info)
        reward = reward if isinstance(reward, float) else one_number(reward, "reward", self.index)
        return self.cast(obs), reward, terminated, truncated, passed

    def close(self) -> None:
        with contained(self.title):
            self.env.close()

    def cast(self, obs: Any) -> Any:
        """Return a copy in the space's form, since envs may all write into one buffer."""
        if type(obs) is np.ndarray and obs.shape == self._shape and obs.dtype == self._dtype:
            return obs.copy()
        if (copy := self.observations.exact_copy(obs)) is not None:
            return copy
        try:
            cast = self.observations.cast(obs)
            self._fractions.check(obs)
        except BadInput as error:
            hint = " If it is a batch, it needs single_observation_space and single_action_space."
            is_batch = self.env.has_wrapper_attr("num_envs")
            raise BadInput(
                f"data.env: in env {self.index}, {_in_users_terms(str(error))}{hint if is_batch else ''}"
            ) from error
        return cast

    def mask(self, obs: Any, info: Info) -> dict[str, np.ndarray]:
        method = self.env.get_wrapper_attr(MASK_METHOD) if self.has_mask_method else None
        row = self.masks.find(obs, info, method() if callable(method) else method)
        return {} if row is None else {MASK_KEY: row}


def _in_users_terms(message: str) -> str:
    """Reword the paths at which `features/agents/joint.py` keeps the agents' observations and the state."""
    message = re.sub(r"'@agents/([^'/]+)/([^']+)'", r"the entry '\2' of the agent '\1'", message)
    message = re.sub(r"'@agents/([^']+)'", r"the observation of the agent '\1'", message)
    return re.sub(r"'@state/([^']+)'", r"the entry '\1' of state()", message).replace("'@state'", "state()")


def make_each(make: Callable[[int], gym.Env], indices: Iterable[int]) -> list[gym.Env]:
    """Make an env for each index. If one fails, close the others, since they may hold a simulator's licences."""
    with ExitStack() as on_failure:
        envs = [on_failure.enter_context(make(index)) for index in indices]
        on_failure.pop_all()
    if len({id(users_own(env.unwrapped)) for env in envs}) < len(envs):
        raise BadInput("data.env returned the same env twice. It must make a new one at each call.")
    return envs


def seeds_for(seed: Sequence[int | None] | int | None, count: int) -> Sequence[int | None]:
    """Return a seed for each env, by Gymnasium's rule."""
    return range(seed, seed + count) if isinstance(seed, int | np.integer) else seed or [None] * count


def stack_infos(infos: Sequence[dict]) -> dict[str, Any]:
    """Stack each key's values. As in Gymnasium, `_key` says which envs gave one, and the other rows mean nothing."""
    stacked: dict[str, Any] = {}
    if not any(infos):
        return stacked
    for key, filler in dict(chain.from_iterable(map(dict.items, filter(None, infos)))).items():
        stacked[key] = np.array([info.get(key, filler) for info in infos])
        stacked[f"_{key}"] = np.array([key in info for info in infos])
    return stacked


class SyncEnvs(SyncVectorEnv):
    """A `SyncVectorEnv` with less overhead, since Gymnasium's `step` takes longer than a cheap env's own.

    It skips what `Adapter` has already done, and has no autoreset.
    """

    def __init__(self, envs: Sequence[gym.Env], stack_infos: Callable = stack_infos) -> None:
        makers = [partial(envs.__getitem__, index) for index in range(len(envs))]
        super().__init__(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
        self._stack_infos = stack_infos
        self._nested_actions = isinstance(self.single_action_space, Dict | Tuple)
        is_nested = isinstance(space := self.single_observation_space, Dict | Tuple)
        self._layout = Layout(space, "obs") if is_nested else None
        self._latest: list[Any] = [None] * len(envs)  # each env's observation

    def reset(self, *, seed: Sequence[int | None] | int | None = None, options: Options | None = None) -> ResetResult:
        options, seeds = dict(options or {}), seeds_for(seed, self.num_envs)
        infos: list[dict] = [{}] * self.num_envs
        for index in np.asarray(options.pop("reset_mask", [True] * self.num_envs)).nonzero()[0].tolist():
            self._latest[index], infos[index] = self.envs[index].reset(seed=seeds[index], options=options)
        return self._stack_observations(), self._stack_infos(infos)

    def step(self, actions: Any) -> BatchStepResult:
        each = list(iterate(self.action_space, actions)) if self._nested_actions else actions
        if len(each) != self.num_envs:
            raise ValueError(f"The vector env got {len(each)} actions for {self.num_envs} envs.")
        rewards, terminated, truncated, infos = [], [], [], []
        for index, env in enumerate(self.envs):
            self._latest[index], reward, is_terminated, is_truncated, info = env.step(each[index])
            rewards.append(reward)
            terminated.append(is_terminated)
            truncated.append(is_truncated)
            infos.append(info)
        stacked = self._stack_infos(infos)
        return self._stack_observations(), np.array(rewards), np.array(terminated), np.array(truncated), stacked

    def call_each(self, name: str, arguments: Sequence[tuple]) -> None:
        for env, given in zip(self.envs, arguments, strict=True):
            env.get_wrapper_attr(name)(*given)

    def _stack_observations(self) -> Any:
        layout = self._layout
        return np.array(self._latest) if layout is None else layout.unflatten(layout.stack(self._latest))
