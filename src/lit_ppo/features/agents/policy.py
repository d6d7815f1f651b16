"""The policies of several agents, which together act as one policy for the joint env of `joint.py`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.envs.spaces.masks import MaskLayout
from lit_ppo.features.agents.happo import turns, with_central_advantage
from lit_ppo.features.agents.joint import ACTIVE, REWARD, TERMINATED, TRUNCATED
from lit_ppo.features.agents.spec import CRITIC, MultiAgentSpec
from lit_ppo.features.agents.team_index import TeamIndex
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.config import PolicyConfig
from lit_ppo.networks.distributions import Joint
from lit_ppo.networks.policy import Policy
from lit_ppo.networks.tower import joint_state_shape
from lit_ppo.types import Batch, Output, Segment, Step, Tensors


class MultiAgentPolicy(Policy):
    """Holds one `ActorCritic` for each team. `Step.team` names a step's team, and is "" for a step of the joint env."""

    def __init__(self, spec: MultiAgentSpec, config: PolicyConfig) -> None:
        super().__init__(spec, config)
        self.teams = {team: ActorCritic(own, config) for team, own in spec.specs.items()}
        self.policies = nn.ModuleList(self.teams.values())  # a ModuleDict would refuse some names
        self.masks = MaskLayout(spec.joint.action)
        self.is_happo = spec.method == "happo"
        self.indices: dict[str, TeamIndex] = {}
        slots = 0
        for team, policy in self.teams.items():
            policy.team = team
            self.indices[team] = TeamIndex(spec, team, slots, self.masks, policy.heads)
            slots += self.indices[team].size
        # All teams' memories go in one tensor, so they need one shape, even if HAPPO's actors and critic differ.
        shape = joint_state_shape([tower for own in self.teams.values() for tower in own.towers])
        self.has_large_memory = any(own.has_large_memory for own in self.teams.values())
        for policy in self.teams.values():
            policy.memory_shape = shape and (len(policy.towers), *shape[1:])
            policy.has_large_memory = self.has_large_memory
        self.memory_shape = policy.memory_shape and (slots, *policy.memory_shape)
        if self.is_happo:  # the joint replay reads these. Assigning would make them submodules, and save them twice
            names = ("value_normalizer", "reward_normalizer", "signal_normalizers")
            vars(self).update({name: getattr(self.teams[CRITIC], name) for name in names})

    @property
    def actor_critics(self) -> dict[str, Any]:
        return self.teams

    @property
    def imitators(self) -> dict[str, Any]:
        """Return the teams, or under HAPPO the joint policy, whose agents share one return and one critic."""
        return {"": self} if self.is_happo else self.teams

    def split(self, segments: dict[str, Segment]) -> dict[str, Segment]:
        if (joint := segments.get("")) is None:
            return segments
        outcomes = joint.next_obs_at(torch.ones_like(joint.ended), [REWARD, TERMINATED, TRUNCATED])
        outcomes = {name: part.unflatten(0, joint.ended.shape) for name, part in outcomes.items()}
        some_ended = (outcomes[TERMINATED] | outcomes[TRUNCATED]).any(-1)
        active = some_ended[some_ended]
        last = Step(joint.next_obs_at(some_ended, joint.step.obs), ~active, active)
        return segments | {team: own.segment(joint, outcomes, last, some_ended) for team, own in self.indices.items()}

    def join(self, columns: Tensors) -> Tensor:
        return torch.cat([columns[team].unflatten(1, (-1, own.size)) for team, own in self.indices.items()], dim=2)

    def share_advantages(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        return with_central_advantage(rollouts) if self.is_happo else rollouts

    def in_turn(self, rollouts: dict[str, Batch], log_prob: Any, generator: torch.Generator | None) -> Iterator[Batch]:
        return turns(rollouts, log_prob, generator) if self.is_happo else iter(rollouts.values())

    def forward(self, step: Step, memory: Tensor | None) -> Output:
        """Evaluate a team's step with that team's networks.

        A joint step, which only HAPPO replays, gets the central critic's value and all active agents' distributions.
        """
        if step.team:
            return self.teams[step.team](step, memory)
        parts: dict[str, Any] = {}
        for policy, index, own, state in self._per_team(step, memory):
            if index.agents and own.active.any():  # an agent that is left out gets no gradient, and so does not move
                for name, part in policy(own, state).distribution.parts.items():
                    parts[index.samples[name][0]] = WhereActive(part, own.active)
        output = self.teams[CRITIC](self.indices[CRITIC].step(step), self.indices[CRITIC].memory(memory))
        return replace(output, distribution=Joint(parts, step.first))

    def act(self, step: Step, memory: Any, noise: dict | None = None) -> tuple[Tensors, Any, dict]:
        action: Tensors = {}
        sample: Tensors = {}
        states = []
        for policy, index, own, state in self._per_team(step, memory, with_state=memory is not None):
            own_action, state, extras = policy.act(own, state, None if noise is None else noise[index.team])
            action |= index.unfold(own_action, index.actions)
            sample |= index.unfold(extras["sample"], index.samples)
            states.append(state)
        if memory is None:
            return action, None, {"sample": sample}
        return (
            action,
            self._join_memory(states),
            {"sample": sample} | ({"memory": memory} if self.records_memory else {}),
        )

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        return self._join_memory(
            [policy.remember(own, state) for policy, _, own, state in self._per_team(step, memory)]
        )

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> dict[str, Tensors]:
        *steps, envs = shape
        streams = {team: envs * index.size for team, index in self.indices.items()}
        return {team: own.noise((*steps, streams[team]), generator) for team, own in self.teams.items()}

    def raw_value(self, step: Step, memory: Tensor | None) -> Tensor:
        """Return [B, all agents] values. Under HAPPO each is the central critic's, of the agents' summed reward."""
        values = torch.zeros_like(step.obs[ACTIVE], dtype=torch.float32)
        for policy, index, own, state in self._per_team(step, memory):
            if policy.spec.has_critic:
                values[:, index.agents or slice(None)] = policy.raw_value(own, state).view(-1, index.size)
        return values

    def summary(self) -> str:
        lines = [f"Several agents, with {self.spec.method.upper()}:"]
        for team, policy in self.teams.items():
            size = self.indices[team].size
            lines.append(f"  {team}{f' x {size}' if size > 1 else ''}. {policy.summary()}")
        return "\n".join(lines)

    def _per_team(
        self, step: Step, memory: Tensor | None, with_state: bool = True
    ) -> Iterator[tuple[ActorCritic, TeamIndex, Step, Any]]:
        for team, index in self.indices.items():
            yield self.teams[team], index, index.step(step, with_state), index.memory(memory)

    def _join_memory(self, states: list[Tensor]) -> Tensor:
        sizes = (index.size for index in self.indices.values())
        return torch.cat([state.unflatten(0, (-1, size)) for state, size in zip(states, sizes, strict=True)], dim=1)


class WhereActive:
    """Wraps one agent's distribution, so that its log-probability and entropy are 0 where the agent is absent."""

    def __init__(self, part: Any, active: Tensor) -> None:
        self.part, self.active = Joint({"": part}, active), active

    def log_prob(self, action: Tensor) -> Tensor:
        return self.part.log_prob({"": action}) * self.active

    def entropy(self) -> Tensor:
        return self.part.entropy() * self.active
