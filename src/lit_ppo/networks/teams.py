"""The policies of several agents, which together act as one policy for the joint env of `joint.py`."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor, nn

from lit_ppo.batch import Step, Tensors
from lit_ppo.joint import ACTIVE, AGENTS, FIRST, agent_specs
from lit_ppo.lineup import CRITIC, Lineup
from lit_ppo.masks import MaskLayout
from lit_ppo.networks.actor_critic import ActorCritic, Output
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.distributions import Joint, WhereActive
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.spaces import AGENT_ID, Layout


class Seats:
    """Where one team's A agents are in the joint env's tensors. They fold into the streams: [..., B] becomes
    [..., B x A], so that advantages, chunks, replay and losses never see an agent.

    Attributes:
        size: A. HAPPO's critic has no agent, and one stream for each env.
        agents: Their places among all agents.
        slots: Their places in the joint memory, which is [B, slots, ...].
        actions: For each part of the team's action, each agent's path in the joint action.
    """

    def __init__(self, lineup: Lineup, team: str, first_slot: int, masks: MaskLayout) -> None:
        members, self.spec, self.team = lineup.teams.get(team, []), lineup.specs[team], team
        specs = agent_specs(lineup.joint)
        self.size = len(members) or 1
        self.agents = [list(specs).index(agent) for agent in members]
        self.slots = slice(first_slot, first_slot + self.size)
        self.actions = _paths({agent: specs[agent].action for agent in members}, "action", "")
        own = _paths({agent: specs[agent].observation for agent in members}, "obs", f"{AGENTS}/")
        # What is not an agent's own is the state, which has the same path in the joint observation.
        self._obs = {name: own.get(name, [name] * self.size) for name in self.spec.leaves if name != AGENT_ID}
        places = [masks.slices.get(path) for paths in zip(*self.actions.values(), strict=True) for path in paths]
        self._choices = [column for place in places if place for column in range(place.start, place.stop)]

    def step(self, joint: Step) -> Step:
        axis, shape = joint.first.dim(), (*joint.first.shape[:-1], joint.first.shape[-1] * self.size)
        present = {name: paths for name, paths in self._obs.items() if paths[0] in joint.obs}  # `Agent` may lack state
        obs = {name: self.fold([joint.obs[path] for path in paths], axis) for name, paths in present.items()}
        if not self.agents:
            return Step(obs, joint.first, joint.active, None, self.team)
        if self.spec.ids:
            obs[AGENT_ID] = (torch.arange(shape[-1], device=joint.first.device) % self.size).expand(shape)
        mask = None
        if joint.action_mask is not None and self._choices:
            mask = joint.action_mask[..., self._choices].reshape(*shape, len(self._choices) // self.size)
        return Step(obs, self.of(joint.obs[FIRST]), self.of(joint.obs[ACTIVE]), mask, self.team)

    def of(self, by_agent: Tensor) -> Tensor:
        """From [..., B, all agents]."""
        return by_agent[..., self.agents].flatten(-2)

    def memory(self, joint: Tensor | None, axis: int = 1) -> Tensor | None:
        """From a tensor whose slots are at `axis`."""
        return None if joint is None else joint.narrow(axis, self.slots.start, self.size).flatten(axis - 1, axis)

    def fold(self, each: list[Tensor], axis: int) -> Tensor:
        """From one tensor for each agent, where B is just before `axis`."""
        return each[0] if self.size == 1 else torch.stack(each, axis).flatten(axis - 1, axis)

    def unfold(self, action: Tensors) -> Tensors:
        """From [B x A, ...] to [B, ...] by joint path."""
        parts = {name: part.unflatten(0, (-1, self.size)).unbind(1) for name, part in action.items()}
        return {
            path: part for name, paths in self.actions.items() for path, part in zip(paths, parts[name], strict=True)
        }


class Teams(nn.Module):
    """One `ActorCritic` for each team, with the methods of a single one. A step's `team` says whose it is, and the
    joint env's steps have none."""

    def __init__(
        self,
        spec: Lineup,
        network: NetworkConfig,
        normalize_observations: bool,
        normalize_values: bool,
        cost_critic: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.network, self.cost_critic = spec, network, cost_critic
        self.normalize_observations, self.normalize_values = normalize_observations, normalize_values
        settings = (network, normalize_observations, normalize_values, cost_critic)
        self.teams = {team: ActorCritic(own, *settings) for team, own in spec.specs.items()}
        self.policies = nn.ModuleList(self.teams.values())  # a ModuleDict would refuse some names
        self.masks = MaskLayout(spec.joint.action)

        self.seats: dict[str, Seats] = {}
        self.heads: dict[str, nn.Module] = {}  # by joint path
        slots = 0
        for team, policy in self.teams.items():
            self.seats[team] = seats = Seats(spec, team, slots, self.masks)
            self.heads |= {path: policy.heads[name] for name, paths in seats.actions.items() for path in paths}
            slots += seats.size
        self.memory_shape = policy.memory_shape and (slots, *policy.memory_shape)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, step: Step, memory: Tensor | None) -> Output:
        """For a team's step, that team's. For a joint step, which only HAPPO replays, the distribution of all the
        active agents' actions, and the central critic's output."""
        if step.team:
            return self.teams[step.team](step, memory)
        parts: dict[str, Any] = {}
        for policy, seats, own, state in self._each(step, memory):
            if seats.agents and own.active.any():  # one that is left out gets no gradient, and so does not move
                for name, part in policy(own, state).distribution.parts.items():
                    parts[seats.actions[name][0]] = WhereActive(part, own.active)
        value = self.teams[CRITIC](self.seats[CRITIC].step(step), self.seats[CRITIC].memory(memory)).value
        return Output(Joint(parts), value)

    def act(self, step: Step, memory: Any, noise: dict | None = None) -> tuple[Tensors, Any, dict]:
        action, sample, states = Tensors(), Tensors(), []
        for policy, seats, own, state in self._each(step, memory):
            own_action, state, extras = policy.act(own, state, None if noise is None else noise[seats.team])
            action |= seats.unfold(own_action)
            sample |= seats.unfold(extras["sample"])
            states.append(state)
        if memory is None:
            return action, None, {"sample": sample}
        return action, self._join(states), {"sample": sample, "memory": memory}

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        return self._join([policy.remember(own, state) for policy, _, own, state in self._each(step, memory)])

    def blank_memory(self, envs: int) -> Tensor | None:
        return None if self.memory_shape is None else torch.zeros(envs, *self.memory_shape, device=self.device)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> dict[str, Tensors]:
        *steps, envs = shape
        return {team: own.noise((*steps, envs * self.seats[team].size), generator) for team, own in self.teams.items()}

    def raw_value(self, step: Step, memory: Tensor | None) -> Tensor:
        """[B, all agents]. Under HAPPO each has the central critic's, which is of their summed reward."""
        values = torch.zeros_like(step.obs[ACTIVE], dtype=torch.float32)
        for policy, seats, own, state in self._each(step, memory):
            if policy.spec.has_critic:
                values[:, seats.agents or slice(None)] = policy.raw_value(own, state).view(-1, seats.size)
        return values

    @property
    def value_normalizer(self) -> Normalizer:
        return self.teams[CRITIC].value_normalizer

    @property
    def reward_normalizer(self) -> Normalizer:
        return self.teams[CRITIC].reward_normalizer

    def summary(self) -> str:
        lines = [f"Several agents, with {self.spec.method.upper()}:"]
        for team, policy in self.teams.items():
            agents = self.spec.teams.get(team, [team])
            lines.append(f"  {team}{f' x {len(agents)}' * (len(agents) > 1)}. {policy.summary()}")
        return "\n".join(lines)

    def _each(self, step: Step, memory: Tensor | None) -> Iterator[tuple[ActorCritic, Seats, Step, Any]]:
        for team, seats in self.seats.items():
            yield self.teams[team], seats, seats.step(step), seats.memory(memory)

    def _join(self, states: list[Tensor]) -> Tensor:
        sizes = (seats.size for seats in self.seats.values())
        return torch.cat([state.unflatten(0, (-1, size)) for state, size in zip(states, sizes, strict=True)], dim=1)


def _paths(spaces: dict[str, Space], root: str, prefix: str) -> dict[str, list[str]]:
    """For each entry of the agents' equal spaces, each agent's path in the joint one."""
    paths: dict[str, list[str]] = {}
    for agent, space in spaces.items():
        joint = Layout(Dict({f"{prefix}{agent}": space}), root).leaves
        for name, path in zip(Layout(space, root).leaves, joint, strict=True):
            paths.setdefault(name, []).append(path)
    return paths
