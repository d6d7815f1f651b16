"""A PettingZoo `ParallelEnv` as one Gymnasium env, with the spaces of `joint.py`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from lit_ppo.core.masks import KEY, METHOD
from lit_ppo.core.spaces import Spec
from lit_ppo.envs.adapter import two_values
from lit_ppo.envs.infos import ALWAYS, BAD_COST, SUCCESS, as_info, numbers_in, one_flag, one_number, success_of
from lit_ppo.multiagent.joint import RETURNS, STATE, JointObservations, by_name, joint_spec
from lit_ppo.support.errors import BadInput, one_line


def has_agents(env: Any) -> bool:
    """Return whether the env is PettingZoo's, without importing PettingZoo."""
    return not isinstance(env, gym.Env) and any(hasattr(env, name) for name in ("possible_agents", "max_num_agents"))


class JointEnv(gym.Env):
    """Steps all agents at once. Its reward is their sum, and its episode ends when no agent is left.

    Args:
        with_state: Whether a critic wants `state()`.
        info_keys: Those that are summed over an episode are summed over the agents, and the others are averaged.
    """

    def __init__(self, env: Any, with_state: bool, info_keys: Mapping[str, str] = ALWAYS) -> None:
        self.parallel_env, self._info_keys = env, {**info_keys, **ALWAYS, BAD_COST: "sum"}
        if hasattr(env, "agent_iter"):
            raise BadInput(
                "data.env is a turn-based (AEC) env. Name its parallel_env instead, or if its agents act once a cycle, "
                "put pettingzoo.utils.aec_to_parallel in data.wrappers."
            )
        try:
            self._ids = {str(agent): agent for agent in env.possible_agents}
            specs = {name: Spec(env.observation_space(key), env.action_space(key)) for name, key in self._ids.items()}
        except (AttributeError, TypeError, KeyError) as error:
            raise BadInput(
                "data.env must have possible_agents, observation_space(agent) and action_space(agent) "
                f"({one_line(error)})."
            ) from error
        if not specs or len(specs) < len(env.possible_agents) or "" in specs:
            raise BadInput(f"data.env: possible_agents must be different names, not {env.possible_agents}.")
        for name, spec in specs.items():
            if not (isinstance(spec.observation, gym.Space) and isinstance(spec.action, gym.Space)):
                raise BadInput(f"data.env: the agent {name!r} must have Gymnasium spaces, not {spec[:2]}.")
        if not _accepts(env.reset, seed=0, options=None):
            raise BadInput("data.env must have PettingZoo's reset(self, seed=None, options=None).")
        if callable(method := getattr(env, METHOD, None)) and not _accepts(method):
            raise BadInput(f"data.env: {METHOD}() must take no argument, and give a dict by agent.")
        self.metadata = {"render_fps": (getattr(env, "metadata", None) or {}).get("render_fps")}
        state_space = self._state_space() if with_state else None
        spec = joint_spec(specs, state_space)
        self.observation_space, self.action_space = spec.observation, spec.action
        self._joint, self._has_state = JointObservations(spec), state_space is not None

    @property
    def np_random(self) -> np.random.Generator:
        """Return the wrapped env's own generator if it can be found, since a checkpoint saves its state."""
        return self._own_generator() or super().np_random

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        self._np_random = value

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        generator, result = self.np_random, None
        if seed is not None or generator is self._own_generator():
            result = self.parallel_env.reset(seed=seed, options=options)
        # PettingZoo has no rule for where an env keeps its generator. If it is hidden, or was just replaced by an
        # unseeded one, only a seed for each episode makes the run repeatable.
        if seed is None and generator is not self._own_generator():
            result = self.parallel_env.reset(seed=int(generator.integers(2**31)), options=options)
        seen, infos = two_values(result)
        if not isinstance(seen, Mapping):
            raise BadInput("data.env: reset must return (observations, infos), both dicts by agent.")
        if not hasattr(self.parallel_env, "agents"):
            raise BadInput("data.env must list the agents that are to act in env.agents, from its reset on.")
        self._active: set[str] = set()
        self._seen: dict[str, Any] = {}
        self._returns = dict.fromkeys(self._ids, 0.0)
        self._successes: dict[str, float] = {}  # each agent's latest report
        obs, info, _ = self._advance(by_name(seen), {}, {}, {}, by_name(infos))
        if not self._active:
            raise BadInput("data.env has no agent in env.agents after a reset.")
        return obs, info

    def step(self, action: Mapping[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self.parallel_env.step({key: action[name] for name, key in self._ids.items() if name in self._active})
        seen, rewards, terminations, truncations, infos = map(by_name, five_dicts(result))
        rewards = {name: one_number(rewards[name], "reward", name) for name in self._ids if name in rewards}
        for name, reward in rewards.items():
            self._returns[name] += reward
        obs, info, truncated = self._advance(seen, rewards, terminations, truncations, infos)
        own = {name: entries for name in self._ids if (entries := as_info(infos.get(name)))}
        numbers = [numbers_in(entries, self._info_keys, name) for name, entries in own.items()]
        for key, reduction in self._info_keys.items():
            if values := [entries[key] for entries in numbers if key in entries]:
                info[key] = sum(values) if reduction == "sum" else fmean(values)
        self._successes |= {name: found for name in own if (found := success_of(own[name])) is not None}
        if ended := not self._active:
            success = {SUCCESS: fmean(self._successes.values())} if self._successes else {}
            info = success | info | {RETURNS: dict(self._returns)}
        return obs, sum(rewards.values()), ended and not truncated, ended and truncated, info

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()

    def mask_rows(self, seen: Mapping[str, Any], infos: Mapping[str, Any], active: set[str]) -> dict[str, np.ndarray]:
        method = getattr(self.parallel_env, METHOD, None) if active else None
        return self._joint.agent_masks(seen, infos, active, method() if callable(method) else method)

    def _advance(
        self, seen: dict[str, Any], rewards: dict[str, float], terminations: dict, truncations: dict, infos: dict
    ) -> tuple[dict[str, Any], dict[str, Any], bool]:
        """Return the joint observation, the info, and whether some agent was truncated."""
        before, listed = self._active, set(map(str, self.parallel_env.agents))
        active = {name for name in listed if not (terminations.get(name) or truncations.get(name))}
        for name in sorted(active - (self._ids.keys() & seen.keys())):
            lack = "has no observation" if name in self._ids else "is not in possible_agents"
            raise BadInput(f"data.env: the agent {name!r} is in env.agents, but {lack}.")
        truncated = {name for name in before - active if truncations.get(name) and not terminations.get(name)}
        # Nothing is bootstrapped after a termination, so what the env shows then is not read: it is often not valid.
        # An agent that is truncated with no last observation keeps its previous one.
        self._seen = {name: seen[name] if name in seen else self._seen[name] for name in truncated | active}
        self._active = active

        flags = {"first": active - before, "terminated": before - active - truncated, "truncated": truncated}
        obs = self._joint.observation(self._seen, rewards, active=active, **flags)
        if self._has_state:
            obs[STATE] = self.parallel_env.state() if self._seen else self._joint.blank_state
        mask = self._joint.joint_mask(self.mask_rows(seen, infos, active))
        return obs, {} if mask is None else {KEY: mask}, bool(truncated)

    def _state_space(self) -> gym.Space | None:
        """Return the state's space, or None if the env has no `state()`, which only calling it can tell."""
        if not hasattr(self.parallel_env, "state"):
            return None
        self.parallel_env.reset(seed=0)
        try:
            state = self.parallel_env.state() if callable(self.parallel_env.state) else None
        except NotImplementedError:
            return None
        except AttributeError as error:
            if error.name != "metadata":  # which PettingZoo reads to word its NotImplementedError
                raise
            return None
        if state is None:
            return None
        if isinstance(space := getattr(self.parallel_env, "state_space", None), gym.Space):
            return space
        if np.asarray(state).dtype.kind not in "biuf":
            raise BadInput("data.env: a state() that is not an array of numbers needs a state_space.")
        return Box(-np.inf, np.inf, np.shape(state))

    def _own_generator(self) -> np.random.Generator | None:
        """Return the generator that the env, or a Gymnasium env inside it, holds, if there is exactly one."""
        parts = vars(getattr(self.parallel_env, "unwrapped", self.parallel_env)).values()
        candidates = (part.np_random if isinstance(part, gym.Env) else part for part in parts)
        found = {id(part): part for part in candidates if isinstance(part, np.random.Generator)}
        return found.popitem()[1] if len(found) == 1 else None


def five_dicts(result: Any) -> tuple:
    """Return a step's result as five dicts. If it has six, move the costs into the infos."""
    is_whole = isinstance(result, tuple | list) and len(result) in (5, 6)
    if not (is_whole and all(isinstance(part, Mapping) for part in result[:-3])):
        raise BadInput("data.env: step must return (observations, rewards, terminations, truncations, infos).")
    seen, rewards, *costs = result[:-3]
    ends, infos = [_flags(part, seen) for part in result[-3:-1]], as_info(result[-1])
    if not costs:
        return seen, rewards, *ends, infos
    with_costs = {agent: {**(infos.get(agent) or {}), "cost": cost} for agent, cost in costs[0].items()}
    return seen, rewards, *ends, {**infos, **with_costs}


def _flags(flags: Any, agents: Iterable[Any]) -> dict[Any, bool]:
    """Return a bool by agent. A lone flag counts for all of them."""
    by_agent = flags if isinstance(flags, Mapping) else dict.fromkeys(agents, flags)
    return {agent: one_flag(flag, "termination or truncation", str(agent)) for agent, flag in by_agent.items()}


def _accepts(function: Callable[..., Any], **arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True
