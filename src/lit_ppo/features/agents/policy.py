"""The policies of several agents, which act as one for the joint env of `joint.py`, or once trained, for their own."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from lit_ppo import BadInput, Batch, Output, Segment, Step
from lit_ppo.features.agents.joint import (
    ACTIVE,
    AGENTS,
    CRITIC,
    REWARD,
    STATE,
    TERMINATED,
    TRUNCATED,
    JointObservations,
    MultiAgentSpec,
    by_name,
)
from lit_ppo.features.agents.team_index import TeamIndex
from lit_ppo.toolkit import (
    MASK_KEY,
    Acted,
    ActorCritic,
    Agent,
    Joint,
    Layout,
    MaskLayout,
    MemoryLayout,
    Policy,
    PolicyConfig,
    ReturnNormalizer,
    Tensors,
    suggestion,
)


class MultiAgentPolicy(Policy):
    """Holds one `ActorCritic` for each team. `Step.team` names a step's team, and is "" for a step of the joint env."""

    spec: MultiAgentSpec

    def __init__(self, spec: MultiAgentSpec, config: PolicyConfig) -> None:
        super().__init__(spec, config)
        layout = _memory_layout(spec, config)
        self.teams = {team: ActorCritic(spaces, config, team, layout) for team, spaces in spec.specs.items()}
        self.policies = nn.ModuleList(self.teams.values())  # a ModuleDict would refuse some names
        self.masks = MaskLayout(spec.env_spec.action)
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
        for team, index in self.indices.items():
            # An agent that is left out gets no gradient, and so does not move.
            if index.agents and (of_team := index.step(step)).active.any():
                for name, part in self.teams[team](of_team, index.memory(memory)).distribution.parts.items():
                    parts[index.samples[name][0]] = WhereActive(part, of_team.active)
        critic = self.indices[CRITIC]
        output = self.teams[CRITIC](critic.step(step), critic.memory(memory))
        return replace(output, distribution=Joint(parts, step.first))

    def act(self, step: Step, memory: Tensor | None, noise: Tensors | None = None) -> Acted:
        actions: Tensors = {}
        samples: Tensors = {}
        memories = []
        for team, index in self.indices.items():
            if index.agents:
                drawn = None if noise is None else {head: noise[paths[0]] for head, paths in index.samples.items()}
                of_team = index.step(step, with_state=memory is not None)
                action, after, extras = self.teams[team].act(of_team, index.memory(memory), drawn)
                actions |= index.unfold(action, index.actions)
                samples |= index.unfold(extras["sample"], index.samples)
                memories += [] if after is None else [after]
            elif memory is not None:  # a central critic only keeps its memory up to date
                memories.append(self.teams[team].remember(index.step(step), index.memory(memory)))
        recorded = {"memory": memory} if memory is not None and self.records_memory else {}
        return actions, None if memory is None else self._join_memory(memories), {"sample": samples, **recorded}

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        return self._join_memory(
            [self.teams[team].remember(index.step(step), index.memory(memory)) for team, index in self.indices.items()]
        )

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
        for team, index in self.indices.items():
            if index.spec.has_critic:
                value = self.teams[team].raw_value(index.step(step), index.memory(memory))
                values[:, index.agents or slice(None)] = value.view(-1, index.size)
        return values

    def summary(self) -> str:
        game = f"A turn-based game of {', '.join(self.spec.agents)}:"
        lines = [game if self.spec.is_turn_based else f"Several agents, with {self.spec.method.upper()}:"]
        for team, index in self.indices.items():
            lines.append(f"  {team}{f' x {index.size}' if index.size > 1 else ''}. {self.teams[team].summary()}")
        return "\n".join(lines)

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


class Agents(Agent):
    """Takes and returns dicts by agent. An agent's memory is cleared when it joins."""

    policy: MultiAgentPolicy

    def __init__(self, policy: MultiAgentPolicy, env: gym.Env | None = None) -> None:
        self._joint = JointObservations(policy.spec.env_spec, policy.env_notes.mask_source or "method")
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
        masks = self._joint.agent_masks(seen, {} if MASK_KEY in infos else infos, seen, from_method=infos.get(MASK_KEY))
        idle = {agent for agent, mask in masks.items() if not mask.any()}
        mask = self._joint.joint_mask({agent: masks[agent] for agent in masks.keys() - idle})
        if not (active := seen.keys() - idle):
            return {}
        actions = self._act(observation, self._joined(seen, active, state), info, mask, deterministic)
        self._acted = active
        return {agent: actions[str(agent)] for agent in observation if str(agent) in active}

    def value(self, observation: Any, state: Any = None) -> dict[Hashable, float]:  # type: ignore[override]
        """Return a value for each agent in `observation`. A central critic needs `state=env.state()`, if it exists."""
        seen = self._by_name(observation)
        values = self._value(observation, self._step(self._joined(seen, set(seen), state)))[0].tolist()
        return {agent: values[self._joint.agents.index(str(agent))] for agent in observation if str(agent) in seen}

    def _is_unchanged(self, step: Step, last: Step) -> bool:
        return all(torch.equal(part, step.obs[name]) for name, part in last.obs.items() if name.startswith(AGENTS))

    def _layouts(self) -> tuple[Layout, Layout | None]:
        seen, hidden = self.policy.spec.deployed()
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

    def _missing(self, step: Step) -> list[str]:
        paths = super()._missing(step)
        return ["state=env.state()" if path.startswith(STATE) else path.removeprefix(f"{AGENTS}/") for path in paths]
