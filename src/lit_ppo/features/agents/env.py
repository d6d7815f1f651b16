"""A PettingZoo env as one Gymnasium env, with the spaces of `joint.py`."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from lit_ppo import BadInput
from lit_ppo.features.agents.joint import RETURNS, STATE, JointObservations, by_name, joint_spec
from lit_ppo.toolkit import (
    DEFAULT_INFO_KEYS,
    MASK_KEY,
    MASK_METHOD,
    MASK_SOURCE_KEY,
    OTHER_INFO_KEYS,
    SUM_REDUCTIONS,
    Spec,
    as_info,
    numbers_in,
    observation_and_info,
    one_flag,
    one_line,
    one_number,
    padded_space,
    success_of,
    with_default_info_keys,
)

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

BOARD_GAMES = ("chess", "connect_four", "go", "tictactoe")  # those of PettingZoo's games that hide nothing


class PettingZooEnv(gym.Env):
    """Wraps a PettingZoo env. Its reward is the sum over the agents, and its episode ends when no agent is left.

    Args:
        with_state: Whether a critic wants `state()`.
        info_keys: The entries of the agents' infos to pass on, and how each is reduced over an episode.
        max_items: What Sequences and Graphs are padded to. Only the spaces are padded here, and not the observations.
    """

    is_turn_based = False

    def __init__(
        self,
        env: "ParallelEnv | AECEnv",
        with_state: bool,
        info_keys: Mapping[str, str] = DEFAULT_INFO_KEYS,
        max_items: int | None = None,
    ) -> None:
        self.pettingzoo_env = env
        self._info_keys = with_default_info_keys(info_keys)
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
        self._mask_method = getattr(env, MASK_METHOD, None)
        if callable(self._mask_method) and not _accepts(self._mask_method):
            raise BadInput(f"data.env: {MASK_METHOD}() must take no argument, and give a dict by agent.")
        metadata = getattr(env, "metadata", None) or {}
        is_board_game = str(metadata.get("name")).rpartition("_v")[0] in BOARD_GAMES
        shows_all = bool(metadata.get("perfect_information", is_board_game))
        self.metadata = {"render_fps": metadata.get("render_fps"), "perfect_information": shows_all}
        spec = joint_spec(specs, self._state_space() if with_state else None, self.is_turn_based)
        spec = spec._replace(observation=padded_space(spec.observation, max_items))
        self.observation_space, self.action_space = spec.observation, spec.action
        self._joint = JointObservations(spec, metadata.get(MASK_SOURCE_KEY))

    @property
    def np_random(self) -> np.random.Generator:
        """Return the wrapped env's own generator if it can be found, since a checkpoint saves its state."""
        return self._own_generator() or super().np_random

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        self._np_random = value

    def render(self) -> Any:
        return self.pettingzoo_env.render()

    def close(self) -> None:
        self.pettingzoo_env.close()

    def _restart(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Reset the wrapped env and the totals, and return what its `reset` gave."""
        gym.Env.reset(self, seed=seed)
        found = self._own_generator()
        generator = self.np_random
        if seed is not None or found is not None:
            result = self.pettingzoo_env.reset(seed=seed, options=options)
        # PettingZoo has no standard place for an env's generator. If it cannot be found, or the reset has just replaced
        # it with an unseeded one, seed every episode so that the run is repeatable.
        if seed is None and (found is None or found is not self._own_generator()):
            result = self.pettingzoo_env.reset(seed=int(generator.integers(2**31)), options=options)
        self._returns = dict.fromkeys(self._ids, 0.0)
        self._successes: dict[str, float] = {}  # each agent's latest report
        return result

    def _count(self, rewards: Mapping[str, Any], infos: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
        """Add a step's rewards and successes to the episode's, and return the rewards as numbers."""
        numbers = {name: one_number(rewards[name], "reward", name) for name in self._ids if name in rewards}
        for name, reward in numbers.items():
            self._returns[name] += reward
        self._successes |= {name: found for name in infos if (found := success_of(infos[name])) is not None}
        return numbers

    def _observation(self, seen: dict[str, Any], rewards: dict[str, float], **flags: set[str]) -> dict[str, Any]:
        obs = self._joint.observation(seen, rewards, **flags)
        if self._joint.blank_state is not None:
            obs[STATE] = self.pettingzoo_env.state() if seen else self._joint.blank_state
        return obs

    def _last_info(self, info: dict[str, Any], by_agent: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        success = {"success": fmean(self._successes.values())} if self._successes else {}
        keys = [str(key) for given in by_agent.values() for key, value in given.items() if value is not None]
        return success | info | {RETURNS: dict(self._returns), OTHER_INFO_KEYS: keys}

    def _state_space(self) -> gym.Space | None:
        """Return the state's space, or None if the env has no `state()`, which only calling it can tell."""
        env = self.pettingzoo_env
        if not hasattr(env, "state"):
            return None
        env.reset(seed=0)
        state = None
        # Some envs have a plain attribute called `state`, which a wrapper's `state()` would try to call.
        if all(callable(layer.state) for layer in (env, getattr(env, "unwrapped", env)) if hasattr(layer, "state")):
            try:
                state = env.state()
            except (NotImplementedError, AttributeError) as error:
                # PettingZoo reads `metadata` for its NotImplementedError's message.
                if isinstance(error, AttributeError) and error.name != "metadata":
                    raise
        if state is None:
            return None
        if isinstance(space := getattr(env, "state_space", None), gym.Space):
            return space
        if np.asarray(state).dtype.kind not in "biuf":
            raise BadInput("data.env: a state() that is not an array of numbers needs a state_space.")
        return Box(-np.inf, np.inf, np.shape(state))

    def _own_generator(self) -> np.random.Generator | None:
        """Return the generator that the env, or a Gymnasium env inside it, holds, if there is exactly one."""
        parts = vars(getattr(self.pettingzoo_env, "unwrapped", self.pettingzoo_env)).values()
        candidates = (part.np_random if isinstance(part, gym.Env) else part for part in parts)
        found = {id(part): part for part in candidates if isinstance(part, np.random.Generator)}
        return found.popitem()[1] if len(found) == 1 else None


class JointEnv(PettingZooEnv):
    """Steps all agents at once.

    An info key that is summed over an episode is summed over the agents too. Any other is averaged over them.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        seen, infos = observation_and_info(self._restart(seed, options))
        if not isinstance(seen, Mapping):
            raise BadInput("data.env: reset must return (observations, infos), both dicts by agent.")
        if not hasattr(self.pettingzoo_env, "agents"):
            raise BadInput("data.env must list the agents that are to act in env.agents, from its reset on.")
        self._active: set[str] = set()
        self._seen: dict[str, Any] = {}
        obs, info, _ = self._advance(by_name(seen), {}, {}, {}, by_name(infos))
        if not self._active:
            raise BadInput("data.env has no agent in env.agents after a reset.")
        return obs, info

    def step(self, action: Mapping[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {key: action[name] for name, key in self._ids.items() if name in self._active}
        seen, rewards, terminations, truncations, infos = map(by_name, five_dicts(self.pettingzoo_env.step(actions)))
        given = {name: entries for name in self._ids if (entries := as_info(infos.get(name)))}
        rewards = self._count(rewards, given)
        obs, info, truncated = self._advance(seen, rewards, terminations, truncations, infos)
        numbers = [numbers_in(entries, self._info_keys, name) for name, entries in given.items()]
        for key, reduction in self._info_keys.items():
            if values := [entries[key] for entries in numbers if key in entries]:
                info[key] = sum(values) if reduction in SUM_REDUCTIONS else fmean(values)
        if ended := not self._active:
            info = self._last_info(info, given)
        return obs, sum(rewards.values()), ended and not truncated, ended and truncated, info

    def step_agents(self, actions: Mapping[Hashable, Any]) -> tuple[Any, ...]:
        """Step the PettingZoo env itself, and return its five dicts."""
        return five_dicts(self.pettingzoo_env.step(actions))

    def mask_rows(self, seen: Mapping[str, Any], infos: Mapping[str, Any], active: set[str]) -> dict[str, np.ndarray]:
        method = getattr(self.pettingzoo_env, MASK_METHOD, None) if active else None
        return self._joint.agent_masks(seen, infos, active, method() if callable(method) else method)

    def _advance(
        self, seen: dict[str, Any], rewards: dict[str, float], terminations: dict, truncations: dict, infos: dict
    ) -> tuple[dict[str, Any], dict[str, Any], bool]:
        """Return the joint observation, the info, and whether some agent was truncated."""
        before = self._active
        listed = set(map(str, self.pettingzoo_env.agents))
        active = {name for name in listed if not (terminations.get(name) or truncations.get(name))}
        for name in sorted(active - (self._ids.keys() & seen.keys())):
            lack = "has no observation" if name in self._ids else "is not in possible_agents"
            raise BadInput(f"data.env: the agent {name!r} is in env.agents, but {lack}.")
        truncated = {name for name in before - active if truncations.get(name) and not terminations.get(name)}
        # An observation after a termination is often invalid, and no bootstrap needs it, so it is not read. A truncated
        # agent that got no final observation keeps its previous one.
        self._seen = {name: seen[name] if name in seen else self._seen[name] for name in truncated | active}
        self._active = active

        terminated = before - active - truncated
        obs = self._observation(
            self._seen, rewards, active=active, first=active - before, terminated=terminated, truncated=truncated
        )
        mask = self._joint.joint_mask(self.mask_rows(seen, infos, active))
        return obs, {} if mask is None else {MASK_KEY: mask}, bool(truncated)


def five_dicts(result: Any) -> tuple:
    """Return a step's result as five dicts. If it has six, move the costs into the infos."""
    is_whole = isinstance(result, tuple | list) and len(result) in (5, 6)
    if not (is_whole and all(isinstance(part, Mapping) for part in result[:-3])):
        raise BadInput("data.env: step must return (observations, rewards, terminations, truncations, infos).")
    seen, rewards, *costs = result[:-3]
    ends = [_flags(part, seen) for part in result[-3:-1]]
    infos = as_info(result[-1])
    by_agent = costs[0] if costs else {}
    with_costs = {agent: {**(infos.get(agent) or {}), "cost": cost} for agent, cost in by_agent.items()}
    return seen, rewards, *ends, {**infos, **with_costs}


def _accepts(function: Callable[..., Any], **arguments: int | None) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True


def _flags(flags: Any, agents: Iterable[Hashable]) -> dict[Hashable, bool]:
    """Return a bool by agent. A lone flag counts for all of them."""
    by_agent = flags if isinstance(flags, Mapping) else dict.fromkeys(agents, flags)
    return {agent: one_flag(flag, "termination or truncation", str(agent)) for agent, flag in by_agent.items()}
