"""Adapting a user's env to what a vector env needs, and explaining what is wrong if that fails."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from lit_ppo.envs.infos import (
    COST,
    LAST_INFO,
    Info,
    Options,
    ResetResult,
    StepResult,
    as_info,
    numbers_in,
    one_flag,
    one_number,
    with_defaults,
)
from lit_ppo.envs.layers import AnyEnv, GymEnv, space_of
from lit_ppo.envs.mask_wrappers import CANNOT_KEEP
from lit_ppo.envs.spaces.casts import FractionCheck
from lit_ppo.envs.spaces.layout import Layout, Spec
from lit_ppo.envs.spaces.masks import KEY, MASK_SOURCE, METHOD, MaskLayout
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.imports import contained, describe_exit
from lit_ppo.support.trees import own_copy

FOR_SCORING = "lit_ppo/for_scoring"  # in the metadata: nothing is learnt from this env, so less has to be refused


class Adapter(gym.Wrapper):
    """Converts an env's results to what a vector env can stack.

    The observation gets its space's dtypes. The reward and each info key become one number, the
    action mask becomes flat, and an episode's last info is passed on as one object.
    """

    def __init__(self, env: gym.Env, index: int, info_keys: Iterable[str] = ()) -> None:
        super().__init__(env)
        self.index = index
        self.info_keys = tuple(with_defaults(dict.fromkeys(info_keys, "last")))
        self.title = f"Env {index} of data.env ({name_of(env)})"
        self.observations = Layout(env.observation_space, "obs")
        self.observation_space = self.observations.space
        self._shape, self._dtype = self.observation_space.shape, self.observation_space.dtype
        self.masks = MaskLayout(env.action_space, (env.metadata or {}).get(MASK_SOURCE))
        self.has_mask_method = self.masks.applies and env.has_wrapper_attr(METHOD)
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
            obs, info = two_values(self.env.reset(seed=seed, options=options))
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
        elif info or self.has_mask_method or (type(obs) is not np.ndarray and isinstance(obs, Mapping)):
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
        method = self.env.get_wrapper_attr(METHOD) if self.has_mask_method else None
        row = self.masks.find(obs, info, method() if callable(method) else method)
        return {} if row is None else {KEY: row}


def _in_users_terms(message: str) -> str:
    """Reword the paths at which `features/agents/joint.py` keeps the agents' observations and the state."""
    message = re.sub(r"'@agents/([^'/]+)/([^']+)'", r"the entry '\2' of the agent '\1'", message)
    message = re.sub(r"'@agents/([^']+)'", r"the observation of the agent '\1'", message)
    return re.sub(r"'@state/([^']+)'", r"the entry '\1' of state()", message).replace("'@state'", "state()")


def is_for_scoring(env: GymEnv) -> bool:
    return FOR_SCORING in (env.metadata or ())


def check_no_mask_is_lost(env: GymEnv) -> None:
    """Refuse an env that has given no mask, if it has one that `keep_hidden_masks` could not pass on."""
    if CANNOT_KEEP in (env.metadata or ()) and not is_for_scoring(env):
        raise BadInput(
            f"A wrapper hides the observation's {KEY}, and {env.metadata[CANNOT_KEEP]} changes the actions that it "
            f'is for. Give the mask of the new actions in info["{KEY}"], or take that wrapper out of data.wrappers.'
        )


def two_values(result: Any) -> tuple[Any, Info]:
    """Return a reset's result as an observation and an info."""
    if not (isinstance(result, tuple | list) and len(result) == 2) or isinstance(result[1], Number):
        raise BadInput("data.env: reset must return (observation, info).")
    return result[0], as_info(result[1])


def five_values(result: Any) -> tuple:
    """Return a step's result as five values. The cost of a six-value result moves into the info."""
    if type(result) is tuple and len(result) == 5 and type(result[4]) is dict:
        return result
    if not (is_sequence := isinstance(result, tuple | list)) or len(result) not in (5, 6):
        given = f"{len(result)} values" if is_sequence else reprlib.repr(result)
        raise BadInput(f"data.env: step must return (observation, reward, terminated, truncated, info), not {given}.")
    obs, reward, *cost, terminated, truncated, info = result
    return obs, reward, terminated, truncated, {**as_info(info), **({COST: cost[0]} if cost else {})}


def name_of(env: GymEnv) -> str:
    """Return the class of the user's own env, inside any wrappers."""
    inner = (env.envs[0] if isinstance(env, SyncVectorEnv) else env).unwrapped
    return type(users_own(inner)).__name__


def users_own(env: AnyEnv) -> object:
    """Return the PettingZoo env or the simulator that one of our adapters holds, or else the env itself."""
    held = vars(env).get("pettingzoo_env" if isinstance(env, gym.Env) else "simulator")
    return env if held is None else held


def spec_of(env: GymEnv) -> Spec:
    spec = Spec(space_of(env, "observation"), space_of(env, "action"))
    for kind in ("observation", "action"):
        if getattr(spec, kind) is None:
            prefix = "single_" if isinstance(env, VectorEnv) else ""
            raise BadInput(f"data.env: {type(env).__name__} must set {prefix}{kind}_space to a Gymnasium space.")
    return spec
