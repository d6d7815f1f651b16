"""Gymnasium's and PettingZoo's own checkers."""

import io
import re
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import closing, redirect_stdout
from copy import deepcopy
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env

from lit_ppo.envs.infos import five_values, observation_and_info, one_flag
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.spaces.layout import Layout, choices_of
from lit_ppo.envs.spaces.masks import MASK_KEY, MaskLayout
from lit_ppo.envs.sync import Adapter
from lit_ppo.networks.policy import PolicySpec
from lit_ppo.support.errors import one_line
from lit_ppo.support.trees import tensors_in
from lit_ppo.tools.doctor import SEEDING_ADVICE, UNLESS_MEANT, Finding

if TYPE_CHECKING:
    from lit_ppo.features.agents.env import JointEnv
    from lit_ppo.features.games.env import TurnEnv

TOPIC = "env checker"
CYCLES = 200
GAMES = 10  # of a turn-based env, since one may end with no reward
# These warnings do not apply: actions are rescaled, observations are normalised, and wrappers are part of the task.
IRRELEVANT = "unwrapped version|is -?infinity|symmetric and normalized|values are equal|unconventional shape"
# Both libraries raise only AssertionError, so nothing but its text tells these apart.
# These errors break the library's rules, but training still works.
TOLERATED = "share an object|exact same space object|cannot be revived|expects a tuple|info are not equivalent"
SEEDING = "(?i)seed|determinis"
Check = Callable[[gym.Env], None]


def run_checker(maker: EnvMaker, spec: PolicySpec) -> Iterator[Finding]:
    if spec.is_turn_based:
        name, check = "PettingZoo's play_test", _check_turns
    elif spec.teams:
        name, check = "PettingZoo's parallel_api_test", _check_agents
    else:
        name, check = "Gymnasium's check_env", _check_env
    name += f" on the task {maker.task_name}" if maker.task_name else ""
    with closing(maker.single()) as env, warnings.catch_warnings(record=True) as caught, redirect_stdout(io.StringIO()):
        warnings.simplefilter("always", UserWarning)
        failure = _failure(check, env)
    texts = (_clean_message(str(warning.message)) for warning in caught if issubclass(warning.category, UserWarning))
    for text in dict.fromkeys(text for text in texts if not re.search(IRRELEVANT, text)):
        yield Finding("note", TOPIC, f"{name} says: {text}", UNLESS_MEANT)
    if failure is None:
        yield Finding("ok", TOPIC, f"{name} passes.")
    elif re.search(TOLERATED, failure) or spec.is_turn_based:  # training needs none of its rules
        yield Finding("warning", TOPIC, f"{name} stops at: {failure}", UNLESS_MEANT)
    elif re.search(SEEDING, failure) and maker.wrappers and _passes_without_wrappers(check, maker):
        yield Finding(
            "warning",
            TOPIC,
            f"{name} stops at: {failure}",
            "A wrapper keeps state between episodes. It is saved if it has state_dict, or is Gymnasium's normaliser.",
        )
    else:
        advice = SEEDING_ADVICE if re.search(SEEDING, failure) else "Correct that, and run doctor again."
        yield Finding("problem", TOPIC, f"{name} fails: {failure}", advice)


def _passes_without_wrappers(check: Check, maker: EnvMaker) -> bool:
    with closing(replace(maker, wrappers=()).single()) as env, warnings.catch_warnings(action="ignore"):
        return _failure(check, env) is None


def _check_env(env: gym.Env) -> None:
    check_env(_MaskedEnv(env), skip_render_check=True, skip_close_check=True)


def _check_agents(env: gym.Env) -> None:
    from pettingzoo.test import parallel_api_test

    parallel_api_test(_MaskedParallelEnv(cast("JointEnv", env.unwrapped)), CYCLES)  # before any padding


def _check_turns(env: gym.Env) -> None:
    from pettingzoo.test.api_test import play_test

    env.unwrapped.reset(seed=0)
    masked = _MaskedAECEnv(cast("TurnEnv", env.unwrapped))
    for _ in range(GAMES):
        play_test(masked, masked.SHOWN, CYCLES)


def _failure(check: Check, env: gym.Env) -> str | None:
    try:
        check(env)
    except AssertionError as error:
        return _clean_message(str(error) or str(traceback.extract_tb(error.__traceback__)[-1].line))
    except Exception as error:
        return one_line(error)
    return None


def _clean_message(message: str) -> str:
    return " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", message).split())[:300]


class _MaskedEnv(gym.Wrapper):
    """Hides masks and six-value steps from Gymnasium's checker, and makes its random actions legal."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._adapter = Adapter(env, 0)
        self.observation_space = self._adapter.observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and isinstance(self.unwrapped.np_random, np.random.Generator):
            gym.Env.reset(self.unwrapped, seed=seed)  # as training does, for an env that forgets to
        self._last = observation_and_info(self.env.reset(seed=seed, options=options or None))
        return self._cast(self._last[0]), dict(self._last[1])

    def step(self, action: Any) -> Any:
        row = self._adapter.mask(*self._last).get(MASK_KEY)
        result = five_values(self.env.step(_to_legal_action(self._adapter.masks, action, row)))
        self._last = result[0], result[4]
        return self._cast(result[0]), result[1], *(one_flag(flag, "flag", 0) for flag in result[2:4]), result[4]

    def _cast(self, obs: Any) -> Any:
        """Cast as training does. The checker would say that a float64 array is outside a float32 space."""
        with warnings.catch_warnings(action="ignore"):
            converted = self._adapter.cast(obs)
            only_type_differs = converted in self.observation_space and (
                bool(tensors_in(obs)) or obs not in self.env.observation_space
            )
        if only_type_differs:
            warnings.warn("The observation does not have its space's dtype, and is cast to it.", stacklevel=1)
        return converted


class _MaskedParallelEnv:
    """Hides masks from PettingZoo's checker, which reads only some forms, and makes its random actions legal."""

    def __init__(self, joint: "JointEnv") -> None:
        self._joint, self._env = joint, joint.pettingzoo_env
        self.unwrapped = self  # it refuses an env that was converted from an AEC one, as the particle tasks are

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, ...]:
        return self._hide_masks(observation_and_info(self._env.reset(seed=seed, options=options)))

    def step(self, actions: Mapping[Hashable, Any]) -> tuple[Any, ...]:
        observations, infos = self._last
        rows = self._joint.mask_rows(observations, infos, set(map(str, actions)))
        legal = {
            agent: _to_legal_action(MaskLayout(self._env.action_space(agent)), action, rows.get(str(agent)))
            for agent, action in actions.items()
        }
        return self._hide_masks(self._joint.step_agents(legal))

    def _hide_masks(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        observations, *rest, infos = result
        self._last = [{str(agent): part[agent] for agent in part} for part in (observations, infos)]
        return dict.fromkeys(observations), *rest, {agent: {} for agent in infos or observations}


class _MaskedAECEnv:
    """Hides masks and observations from PettingZoo's turn-based checker, and makes its random actions legal."""

    SHOWN = np.ones(2, np.float32)

    def __init__(self, turns: "TurnEnv") -> None:
        self._turns, self._env = turns, turns.pettingzoo_env
        self._seeds = count()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def observation_space(self, agent: Hashable) -> gym.Space:
        return gym.spaces.Box(0, 1, self.SHOWN.shape)

    def action_space(self, agent: Hashable) -> SimpleNamespace:
        row = self._turns.mask_of(str(agent), self._env.observe(agent))
        space = deepcopy(self._env.action_space(agent))
        space.seed(next(self._seeds))
        return SimpleNamespace(sample=lambda mask=None: _to_legal_action(MaskLayout(space), space.sample(), row))

    def last(self) -> tuple[Any, ...]:
        return self.SHOWN, *self._env.last(observe=False)[1:]


def _to_legal_action(masks: MaskLayout, action: Any, row: np.ndarray | None) -> Any:
    """Map each choice to a legal one. The result depends only on the action and the mask, as the checker needs."""
    if row is None:
        return action
    layout = Layout(masks.space, "action")
    flat = deepcopy(layout.flatten(action))
    for name, place in masks.slices.items():
        leaf: Any = layout.leaves[name]
        parts = np.split(row[place], np.cumsum(choices_of(leaf))[:-1])
        drawn = zip(np.ravel(flat[name] - leaf.start), map(np.flatnonzero, parts), strict=True)
        chosen = [legal[index % len(legal)] if len(legal) else index for index, legal in drawn]
        flat[name] = np.reshape(chosen, leaf.shape) + leaf.start
    return layout.unflatten(flat)
