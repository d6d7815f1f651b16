"""The policies of several agents, which together act as one policy for the joint env of `joint.py`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from lit_ppo import Batch, Output, Segment, Step
from lit_ppo.features.agents.joint import ACTIVE, REWARD, TERMINATED, TRUNCATED
from lit_ppo.features.agents.spec import CRITIC, MultiAgentSpec
from lit_ppo.features.agents.team_index import TeamIndex
from lit_ppo.toolkit import (
    Acted,
    ActorCritic,
    Joint,
    MaskLayout,
    MemoryLayout,
    Policy,
    PolicyConfig,
    ReturnNormalizer,
    Tensors,
)


class TeamStep(NamedTuple):
    """One team's part of a joint step."""

    policy: ActorCritic
    place: TeamIndex
    step: Step
    memory: Tensor | None


class MultiAgentPolicy(Policy):
    """Holds one `ActorCritic` for each team. `Step.team` names a step's team, and is "" for a step of the joint env."""

    spec: MultiAgentSpec

    def __init__(self, spec: MultiAgentSpec, config: PolicyConfig) -> None:
        super().__init__(spec, config)
        layout = _memory_layout(spec, config)
        self.teams = {team: ActorCritic(spaces, config, team, layout) for team, spaces in spec.specs.items()}
        self.policies = nn.ModuleList(self.teams.values())  # a ModuleDict would refuse some names
        self.masks = MaskLayout(spec.joint.action)
        self.is_happo = spec.method == "happo"
        self.needs_env_state = spec.method != "ippo"
        self.indices: dict[str, TeamIndex] = {}
        slots = 0
        for team, policy in self.teams.items():
            self.indices[team] = TeamIndex(spec, team, slots, self.masks, policy.heads)
            slots += self.indices[team].size
        self.has_large_memory = layout.is_large
        self.memory_shape = layout.shape(slots, len(policy.towers))

    @property
    def actor_critics(self) -> dict[str, ActorCritic]:
        return self.teams

    @property
    def imitators(self) -> Mapping[str, Policy]:
        """Return the teams, or under HAPPO the joint policy, whose agents share one return and one critic."""
        return {"": self} if self.is_happo else self.teams

    # HAPPO's joint replay measures its returns in the units of the central critic.

    @property
    def value_normalizer(self) -> ReturnNormalizer:
        return self.teams[CRITIC].value_normalizer

    @property
    def reward_normalizer(self) -> ReturnNormalizer:
        return self.teams[CRITIC].reward_normalizer

    @property
    def signal_normalizers(self) -> dict[str, ReturnNormalizer]:
        return self.teams[CRITIC].signal_normalizers

    def split(self, segments: dict[str, Segment]) -> dict[str, Segment]:
        if (joint := segments.get("")) is None:
            return segments
        outcomes = joint.next_obs_at(torch.ones_like(joint.ended), [REWARD, TERMINATED, TRUNCATED])
        outcomes = {name: part.unflatten(0, joint.ended.shape) for name, part in outcomes.items()}
        some_ended = (outcomes[TERMINATED] | outcomes[TRUNCATED]).any(-1)
        active = some_ended[some_ended]
        last = Step(joint.next_obs_at(some_ended, joint.step.obs), first=~active, active=active)
        by_team = {team: index.segment(joint, outcomes, last, some_ended) for team, index in self.indices.items()}
        return segments | by_team

    def join(self, columns: Tensors) -> Tensor:
        by_agent = [columns[team].unflatten(1, (-1, index.size)) for team, index in self.indices.items()]
        return torch.cat(by_agent, dim=2)

    def share_advantages(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        return with_central_advantage(rollouts) if self.is_happo else rollouts

    def in_turn(
        self, rollouts: dict[str, Batch], log_prob: Callable[[Batch], Tensor], generator: torch.Generator | None
    ) -> Iterator[Batch]:
        return turns(rollouts, log_prob, generator) if self.is_happo else iter(rollouts.values())

    def forward(self, step: Step, memory: Tensor | None) -> Output:
        """Evaluate a team's step with that team's networks.

        A joint step, which only HAPPO replays, gets the central critic's value and all active agents' distributions.
        """
        if step.team:
            return self.teams[step.team](step, memory)
        parts = {}
        for team in self._per_team(step, memory):
            # An agent that is left out gets no gradient, and so does not move.
            if team.place.agents and team.step.active.any():
                for name, part in team.policy(team.step, team.memory).distribution.parts.items():
                    parts[team.place.samples[name][0]] = WhereActive(part, team.step.active)
        critic = self.indices[CRITIC]
        output = self.teams[CRITIC](critic.step(step), critic.memory(memory))
        return replace(output, distribution=Joint(parts, step.first))

    def act(self, step: Step, memory: Tensor | None, noise: Tensors | None = None) -> Acted:
        actions: Tensors = {}
        samples: Tensors = {}
        memories = []
        for team in self._per_team(step, memory, with_state=memory is not None):
            if not team.place.agents:  # a central critic only keeps its memory up to date
                memories += [] if team.memory is None else [team.policy.remember(team.step, team.memory)]
                continue
            drawn = None if noise is None else {head: noise[paths[0]] for head, paths in team.place.samples.items()}
            action, after, extras = team.policy.act(team.step, team.memory, drawn)
            actions |= team.place.unfold(action, team.place.actions)
            samples |= team.place.unfold(extras["sample"], team.place.samples)
            if after is not None:
                memories.append(after)
        if memory is None:
            return actions, None, {"sample": samples}
        recorded = {"memory": memory} if self.records_memory else {}
        return actions, self._join_memory(memories), {"sample": samples, **recorded}

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        memories = []
        for team in self._per_team(step, memory):
            assert team.memory is not None
            memories.append(team.policy.remember(team.step, team.memory))
        return self._join_memory(memories)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensors:
        """Draw each team's noise, under the paths of its first agent's samples."""
        *steps, envs = shape
        noise: Tensors = {}
        for team, index in self.indices.items():
            drawn = self.teams[team].noise((*steps, envs * index.size), generator)
            noise |= {index.samples[head][0]: part for head, part in drawn.items()}
        return noise

    def raw_value(self, step: Step, memory: Tensor | None) -> Tensor:
        """Return [B, all agents] values. Under HAPPO each is the central critic's, of the agents' summed reward."""
        values = torch.zeros_like(step.obs[ACTIVE], dtype=torch.float32)
        for team in self._per_team(step, memory):
            if team.policy.spec.has_critic:
                value = team.policy.raw_value(team.step, team.memory)
                values[:, team.place.agents or slice(None)] = value.view(-1, team.place.size)
        return values

    def summary(self) -> str:
        lines = [self._title()]
        for team, policy in self.teams.items():
            size = self.indices[team].size
            lines.append(f"  {team}{f' x {size}' if size > 1 else ''}. {policy.summary()}")
        return "\n".join(lines)

    def _title(self) -> str:
        return f"Several agents, with {self.spec.method.upper()}:"

    def _per_team(self, step: Step, memory: Tensor | None, with_state: bool = True) -> Iterator[TeamStep]:
        for team, index in self.indices.items():
            yield TeamStep(self.teams[team], index, index.step(step, with_state), index.memory(memory))

    def _join_memory(self, memories: list[Tensor]) -> Tensor:
        pairs = zip(memories, self.indices.values(), strict=True)
        return torch.cat([memory.unflatten(0, (-1, index.size)) for memory, index in pairs], dim=1)


def _memory_layout(spec: MultiAgentSpec, config: PolicyConfig) -> MemoryLayout:
    """All teams' memories go in one tensor. Only built networks know their states' shapes, so build some to see."""
    if not (config.network.memory or config.network.of_critic().memory):
        return MemoryLayout(None, is_large=False)
    with torch.random.fork_rng(devices=[]):
        return MemoryLayout.of([tower for team in spec.specs.values() for tower in ActorCritic(team, config).towers])


class WhereActive:
    """Wraps one agent's distribution, so that its log-probability and entropy are 0 where the agent is absent."""

    def __init__(self, part: Distribution, active: Tensor) -> None:
        self.part = Joint({"": part}, active)
        self.active = active

    def log_prob(self, action: Tensor) -> Tensor:
        return self.part.log_prob({"": action}) * self.active

    def entropy(self) -> Tensor:
        return self.part.entropy() * self.active


# HAPPO (Kuba et al. 2022): one critic's advantage for all agents, which are updated in turn


def with_central_advantage(rollouts: dict[str, Batch]) -> dict[str, Batch]:
    """Give the actors the critic's advantage, and leave the critic only its target."""
    critic = rollouts[CRITIC]
    zeros = torch.zeros_like(critic.advantage)
    actors = {
        team: rollout._replace(advantage=critic.advantage, signals=critic.signals, target=zeros)
        for team, rollout in rollouts.items()
    }
    return actors | {CRITIC: critic._replace(advantage=zeros)}


def turns(
    rollouts: dict[str, Batch], log_prob: Callable[[Batch], Tensor], generator: torch.Generator | None
) -> Iterator[Batch]:
    """Yield each agent's [T, B] rollout, and then the critic's. Train on each before asking for the next.

    An agent's objective is F min(r A, clip(r) A). The factor F is the product of the probability ratios of the agents
    that were updated before it. F is positive, so it can be multiplied into the advantage, and the loss needs no
    change. With a `generator`, the agents come in a random order.
    """
    agents = [team for team in rollouts if team != CRITIC]
    if generator is not None:
        agents = [agents[index] for index in torch.randperm(len(agents), generator=generator)]
    factor = torch.ones_like(rollouts[CRITIC].advantage)
    for agent in agents[:-1]:
        rollout = rollouts[agent]
        before = log_prob(rollout)  # not the stored one, which under `whole_episodes` can be epochs old
        yield rollout._replace(advantage=factor * rollout.advantage)
        factor = factor * torch.where(rollout.step.active, (log_prob(rollout) - before).exp(), 1.0)
    yield rollouts[agents[-1]]._replace(advantage=factor * rollouts[agents[-1]].advantage)
    yield rollouts[CRITIC]
