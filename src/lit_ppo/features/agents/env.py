"""A PettingZoo `ParallelEnv` as one Gymnasium env, with the spaces of `joint.py`."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from lit_ppo.envs.adapter import two_values
from lit_ppo.envs.infos import OTHER_KEYS, SUMS, as_info, keys_of_agents, numbers_in, one_flag
from lit_ppo.envs.spaces.masks import KEY, METHOD
from lit_ppo.features.agents.base_env import PettingZooEnv
from lit_ppo.features.agents.joint import STATE, by_name
from lit_ppo.support.errors import BadInput


class JointEnv(PettingZooEnv):
    """Steps all agents at once.

    An info key that is summed over an episode is summed over the agents too. Any other is averaged over them.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        seen, infos = two_values(self._restart(seed, options))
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
        result = self.pettingzoo_env.step(
            {key: action[name] for name, key in self._ids.items() if name in self._active}
        )
        seen, rewards, terminations, truncations, infos = map(by_name, five_dicts(result))
        own = {name: entries for name in self._ids if (entries := as_info(infos.get(name)))}
        rewards = self._count(rewards, own)
        obs, info, truncated = self._advance(seen, rewards, terminations, truncations, infos)
        numbers = [numbers_in(entries, self._info_keys, name) for name, entries in own.items()]
        for key, reduction in self._info_keys.items():
            if values := [entries[key] for entries in numbers if key in entries]:
                info[key] = sum(values) if reduction in SUMS else fmean(values)
        if ended := not self._active:
            info = self._last_info(info) | {OTHER_KEYS: keys_of_agents(own)}
        return obs, sum(rewards.values()), ended and not truncated, ended and truncated, info

    def mask_rows(self, seen: Mapping[str, Any], infos: Mapping[str, Any], active: set[str]) -> dict[str, np.ndarray]:
        method = getattr(self.pettingzoo_env, METHOD, None) if active else None
        return self._joint.agent_masks(seen, infos, active, method() if callable(method) else method)

    def _advance(
        self, seen: dict[str, Any], rewards: dict[str, float], terminations: dict, truncations: dict, infos: dict
    ) -> tuple[dict[str, Any], dict[str, Any], bool]:
        """Return the joint observation, the info, and whether some agent was truncated."""
        before, listed = self._active, set(map(str, self.pettingzoo_env.agents))
        active = {name for name in listed if not (terminations.get(name) or truncations.get(name))}
        for name in sorted(active - (self._ids.keys() & seen.keys())):
            lack = "has no observation" if name in self._ids else "is not in possible_agents"
            raise BadInput(f"data.env: the agent {name!r} is in env.agents, but {lack}.")
        truncated = {name for name in before - active if truncations.get(name) and not terminations.get(name)}
        # An observation after a termination is often invalid, and no bootstrap needs it, so it is not read. A truncated
        # agent that got no final observation keeps its previous one.
        self._seen = {name: seen[name] if name in seen else self._seen[name] for name in truncated | active}
        self._active = active

        flags = {"first": active - before, "terminated": before - active - truncated, "truncated": truncated}
        obs = self._joint.observation(self._seen, rewards, active=active, **flags)
        if self._has_state:
            obs[STATE] = self.pettingzoo_env.state() if self._seen else self._joint.blank_state
        mask = self._joint.joint_mask(self.mask_rows(seen, infos, active))
        return obs, {} if mask is None else {KEY: mask}, bool(truncated)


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
