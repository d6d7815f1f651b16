"""Converting between the joint env's tensors and one team's."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from lit_ppo import Segment, Step
from lit_ppo.features.agents.joint import (
    ACTIVE,
    AGENTS,
    FIRST,
    REWARD,
    TERMINATED,
    TRUNCATED,
    MultiAgentSpec,
    agent_specs,
)
from lit_ppo.toolkit import AGENT_ID, Layout, MaskLayout, Tensors, map_tensors

Memory = TypeVar("Memory", Tensor, Tensor | None)


class TeamIndex:
    """Locates one team's A agents in the joint env's tensors.

    Each agent becomes a stream: [..., B] turns into [..., B x A], so advantages, replay and losses never see agents.

    Attributes:
        size: A. HAPPO's critic has no agent, and one stream for each env.
        agents: Their indices among all agents.
        slots: Their indices in the joint memory, which is [B, slots, ...].
        actions: For each part of the team's action, each agent's path in the joint action.
        samples: The same for each head's sample.
    """

    def __init__(
        self, spec: MultiAgentSpec, team: str, first_slot: int, masks: MaskLayout, heads: Iterable[str]
    ) -> None:
        members = spec.teams.get(team, [])
        specs = agent_specs(spec.env_spec)
        self.team = team
        self.spec = spec.specs[team]
        self.size = len(members) or 1
        self._is_turn_based = spec.is_turn_based
        self.agents = [list(specs).index(agent) for agent in members]
        self._agents = _as_index(self.agents)
        self.slots = slice(first_slot, first_slot + self.size)
        self.actions = _paths({agent: specs[agent].action for agent in members}, "action", "")
        self.samples = {name: self.actions.get(name, members) for name in heads}  # a head may serve a whole Dict
        of_agents = _paths({agent: specs[agent].observation for agent in members}, "obs", f"{AGENTS}/")
        # An entry that belongs to no agent is the global state, whose path is the same in the joint observation.
        self._obs = {name: of_agents.get(name, [name]) for name in self.spec.leaves if name != AGENT_ID}
        self._of_agents = {name: paths for name, paths in self._obs.items() if name in of_agents}
        places = [masks.slices.get(path) for paths in zip(*self.actions.values(), strict=True) for path in paths]
        self._choices = _as_index([column for place in places if place for column in range(place.start, place.stop)])

    def step(self, joint: Step, with_state: bool = True) -> Step:
        """Return the team's step. The state is repeated for each agent, so leave it out if no critic will run."""
        axis = joint.first.dim()
        wanted = (self._obs if with_state else self._of_agents).items()
        present = {name: paths for name, paths in wanted if paths[0] in joint.obs}  # `Agent` may lack the state
        obs = {name: self.fold([joint.obs[path] for path in paths], axis) for name, paths in present.items()}
        if not self.agents:
            return Step(obs, joint.first, joint.active, None, self.team)
        if self.spec.ids:
            obs[AGENT_ID] = torch.arange(self.size, device=joint.first.device).repeat(joint.first.shape)
        mask = None
        if joint.action_mask is not None and self._choices:
            mask = joint.action_mask[..., self._choices].unflatten(-1, (self.size, -1)).flatten(-3, -2)
        return Step(obs, self.select(joint.obs[FIRST]), self.select(joint.obs[ACTIVE]), mask, self.team)

    def segment(self, joint: Segment, outcomes: Tensors, last: Step, some_ended: Tensor) -> Segment:
        """Return the team's [T, B x A] segment, with its agents' rewards and endings. HAPPO's critic gets the env's.

        `outcomes` has all agents' rewards and endings. `last` has the next observation wherever `some_ended` is true.
        """

        def repeated(column: Tensor) -> Tensor:
            return column.repeat_interleave(self.size, dim=1)

        def folded(parts: Tensors, paths: dict[str, list[str]], prefix: str = "") -> Tensors:
            return {prefix + name: self.fold([parts[prefix + path] for path in paths[name]], 2) for name in paths}

        step = self.step(joint.step)
        step = step._replace(active=step.active & repeated(joint.step.active))
        reward, terminated, truncated = joint.reward, joint.terminated, joint.truncated
        if self.agents:
            reward, terminated, truncated = (self.select(outcomes[name]) for name in (REWARD, TERMINATED, TRUNCATED))
        ended = (terminated | truncated).view(*some_ended.shape, self.size)[some_ended].flatten()
        extras: dict = {
            name: self.memory(part, 2) if name in ("memory", "log_prob") else repeated(part)
            for name, part in joint.extras.items()
            if not name.startswith("sample/")
        }
        return Segment(
            step=step,
            action=folded(joint.action, self.actions),
            reward=reward if self._is_turn_based else reward * step.active,  # players get rewards between turns
            terminated=terminated,
            truncated=truncated,
            infos=map_tensors(repeated, joint.infos),
            extras=extras | folded(joint.extras, self.samples, "sample/"),
            ended_obs={name: part[ended] for name, part in self.step(last).obs.items()},
            start_memory=self.memory(joint.start_memory),
            final_step=self.step(joint.final_step),
            final_memory=self.memory(joint.final_memory),
        )

    def select(self, by_agent: Tensor) -> Tensor:
        """Map [..., B, all agents] to the team's [..., B x A]."""
        return by_agent[..., self._agents].flatten(-2)

    def memory(self, joint: Memory, axis: int = 1) -> Memory:
        """Take the team's part of a joint tensor whose slots are at `axis`."""
        return joint if joint is None else joint.narrow(axis, self.slots.start, self.size).flatten(axis - 1, axis)

    def fold(self, each: list[Tensor], axis: int) -> Tensor:
        """Merge the agents' tensors into one with B x A just before `axis`. A lone tensor is repeated for all."""
        if len(each) == 1:
            return each[0] if self.size == 1 else each[0].repeat_interleave(self.size, axis - 1)
        return torch.stack(each, axis).flatten(axis - 1, axis)

    def unfold(self, action: Tensors, paths: dict[str, list[str]]) -> Tensors:
        """Split [B x A, ...] into each agent's [B, ...], by its path in the joint action."""
        parts = {name: part.unflatten(0, (-1, self.size)).unbind(1) for name, part in action.items()}
        return {path: part for name in paths for path, part in zip(paths[name], parts[name], strict=True)}


def _as_index(indices: list[int]) -> list[int] | slice:
    """Return a slice if the indices are consecutive. A list must be copied to the device at each use."""
    is_consecutive = indices and indices == list(range(indices[0], indices[-1] + 1))
    return slice(indices[0], indices[-1] + 1) if is_consecutive else indices


def _paths(spaces: dict[str, Space], root: str, prefix: str) -> dict[str, list[str]]:
    """Map each entry of the agents' equal spaces to every agent's path for it in the joint space."""
    paths: dict[str, list[str]] = {}
    for agent, space in spaces.items():
        joint = Layout(Dict({f"{prefix}{agent}": space}), root).leaves
        for name, path in zip(Layout(space, root).leaves, joint, strict=True):
            paths.setdefault(name, []).append(path)
    return paths
