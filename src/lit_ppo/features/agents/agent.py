"""A trained policy that acts for all agents of a PettingZoo env."""

from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
import torch

from lit_ppo import BadInput, Step
from lit_ppo.features.agents.joint import AGENTS, STATE, JointObservations, as_infos, by_name
from lit_ppo.features.agents.policy import MultiAgentPolicy
from lit_ppo.toolkit import KEY, Agent, Layout, suggestion


class Agents(Agent):
    """Takes and returns dicts by agent. An agent's memory is cleared when it joins."""

    _policy: MultiAgentPolicy

    def __init__(self, policy: MultiAgentPolicy, env: gym.Env | None = None) -> None:
        self._joint = JointObservations(policy.spec.joint, policy.env_notes.mask_source or "method")
        super().__init__(policy, env)

    def reset(self) -> None:
        super().reset()
        self._acted: set[str] = set()

    def act(
        self, observation: Any, info: Any = None, deterministic: bool | None = None, state: Any = None
    ) -> dict[Hashable, Any]:
        """Return an action for each agent in `observation`, except one whose mask allows nothing.

        An env also returns observations for agents that have just finished, so pass only those in `env.agents`. `state`
        is needed only to update the memory of a critic that sees `env.state()`.
        """
        seen = self._by_name(observation)
        infos = by_name(info or {})
        masks = self._joint.agent_masks(seen, as_infos(infos[KEY]) if KEY in infos else infos, seen)
        idle = {agent for agent, mask in masks.items() if not mask.any()}
        mask = self._joint.joint_mask({agent: masks[agent] for agent in masks.keys() - idle})
        if not (active := seen.keys() - idle):
            return {}
        self._check_mask_given(mask, info)
        actions = self._act(observation, self._joined(seen, active, state), mask, deterministic)
        self._acted = active
        return {agent: actions[str(agent)] for agent in observation if str(agent) in active}

    def value(self, observation: Any, state: Any = None) -> dict[Hashable, float]:  # type: ignore[override]
        """Return a value for each agent in `observation`. A central critic needs `state=env.state()`, if it exists."""
        seen = self._by_name(observation)
        step = self._step(self._joined(seen, set(seen), state))
        values = self._value(observation, step)[0].tolist()
        return {agent: values[self._joint.agents.index(str(agent))] for agent in observation if str(agent) in seen}

    def _is_unchanged(self, step: Step, last: Step) -> bool:
        return all(torch.equal(part, step.obs[name]) for name, part in last.obs.items() if name.startswith(AGENTS))

    def _layouts(self) -> tuple[Layout, Layout | None]:
        seen, hidden = self._policy.spec.deployed()
        return Layout(seen, "obs"), Layout(hidden, "obs") if hidden.spaces else None

    def _by_name(self, observation: Any) -> dict[str, Any]:
        if not isinstance(observation, Mapping):
            kind = type(observation).__name__
            raise BadInput(f"This policy is for several agents: give it a dict by agent, not a {kind}.")
        known = {name: obs for name, obs in by_name(observation).items() if name in self._joint.agents}
        # PettingZoo allows other entries, such as "common", and training ignores them. A likely typo is refused.
        for name in by_name(observation).keys() - known.keys():
            if (hint := suggestion(name, self._joint.agents)) or not known:
                raise BadInput(f"This policy has no agent {name!r}.{hint}")
        return known

    def _joined(self, seen: dict[str, Any], active: set[str], state: Any) -> dict[str, Any]:
        joint = self._joint.observation(seen, {}, active=active, first=active - self._acted)
        return joint if state is None else joint | {STATE: state}

    def _shown(self, path: str) -> str:
        return "state=env.state()" if path.startswith(STATE) else path.removeprefix(f"{AGENTS}/")
