"""The joint observation and action of the Gymnasium env that wraps a PettingZoo env, and its agents' teams.

The action is a Dict by agent. The observation is a Dict of these, where [n] follows the order of the agents:

    @agents      a Dict by agent. One that is absent has a blank observation
    @state       what `state()` gave, if a central critic needs it and the env has it
    @active      [n]: who acts now
    @first       [n]: for whom this is the first step since it joined
    @reward      [n]: the previous step's reward
    @terminated  [n]: who terminated at the previous step
    @truncated   [n]: who was truncated at the previous step. Its observation is then its final one
    @turn        only in a turn-based game: the index of the one player who acts now

So the vector envs, the roller and the checkpoint need to know nothing of agents.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from lit_ppo import BadInput
from lit_ppo.toolkit import (
    MASK_METHOD,
    Arrays,
    Layout,
    MaskLayout,
    MaskSource,
    MultiAgentConfig,
    PolicySpec,
    Spec,
    shape_of,
    suggestion,
)

Value = TypeVar("Value")

AGENTS, STATE, ACTIVE, FIRST = "@agents", "@state", "@active", "@first"
REWARD, TERMINATED, TRUNCATED = "@reward", "@terminated", "@truncated"
TURN = "@turn"
FLAGS = {"active": ACTIVE, "first": FIRST, "terminated": TERMINATED, "truncated": TRUNCATED}
RETURNS = "lit_ppo/returns"  # the key of the agents' returns in an episode's last info
CRITIC = "critic"  # HAPPO's central critic is updated as a team of its own
SETTINGS = ("method", "teams", "agent_ids", "critic_keys")  # the fields of `MultiAgentSpec` after `env_spec`


def joint_spec(agents: Mapping[str, Spec], state: Space | None, is_turn_based: bool = False) -> Spec:
    flags = {name: Box(0, 1, (len(agents),), np.bool_) for name in FLAGS.values()}  # type: ignore[arg-type]
    # Lists of pairs, since Gymnasium would sort a dict.
    seen = Dict([(agent, spec.observation) for agent, spec in agents.items()])
    entries: dict[str, Space] = {AGENTS: seen, REWARD: Box(-np.inf, np.inf, (len(agents),)), **flags}
    if is_turn_based:
        entries[TURN] = Discrete(len(agents))
    actions = Dict([(agent, spec.action) for agent, spec in agents.items()])
    return Spec(Dict(entries | ({} if state is None else {STATE: state})), actions)


def entries_of(space: Space) -> dict[str, Space]:
    return dict(space.spaces) if isinstance(space, Dict) else {}


def agent_specs(joint: Spec) -> dict[str, Spec]:
    seen = entries_of(entries_of(joint.observation)[AGENTS])
    return {agent: Spec(seen[agent], action) for agent, action in entries_of(joint.action).items()}


class JointObservations:
    """Turns PettingZoo's dicts, keyed by each agent's name as text, into one observation and one mask."""

    def __init__(self, joint: Spec, mask_source: MaskSource | None = None) -> None:
        specs = agent_specs(joint)
        entries = entries_of(joint.observation)
        self.agents = list(specs)
        self._is_turn_based = TURN in entries
        self.masks = {agent: MaskLayout(spec.action, mask_source) for agent, spec in specs.items()}
        self._nobody = np.zeros(len(specs), bool)
        self._all_legal = {agent: np.ones(layout.size, bool) for agent, layout in self.masks.items()}
        self._blanks = {agent: _blank(Layout(spec.observation, "obs")) for agent, spec in specs.items()}
        self.blank_state = _blank(Layout(entries[STATE], "obs")) if STATE in entries else None

    def observation(self, seen: Mapping[str, Any], rewards: Mapping[str, float], **flags: set[str]) -> dict[str, Any]:
        """Return the joint observation without the state. `flags` says which agents are `active`, `first` and so on."""
        joint: dict[str, Any] = {AGENTS: self._blanks | dict(seen)}
        joint[REWARD] = np.array([rewards.get(agent, 0.0) for agent in self.agents], np.float32)
        for name, path in FLAGS.items():
            agents = flags.get(name)
            joint[path] = np.array([agent in agents for agent in self.agents]) if agents else self._nobody
        if self._is_turn_based:
            joint[TURN] = joint[ACTIVE].argmax()
        return joint

    def agent_masks(
        self, seen: Mapping[str, Any], infos: Mapping[str, Any], agents: Iterable[str], from_method: Any = None
    ) -> Arrays:
        """Return the mask of each of `agents` that has one. `from_method` is what `action_masks()` gave."""
        if not isinstance(from_method, Mapping | None):
            raise BadInput(
                f"With several agents, {MASK_METHOD}() must give a dict by agent, not a {type(from_method).__name__}."
            )
        given = by_name(from_method or {})
        found = {}
        for agent in sorted(agents):  # so that an error always names the same one
            try:
                found[agent] = self.masks[agent].find(seen[agent], infos.get(agent), given.get(agent))
            except BadInput as error:
                raise BadInput(f"For the agent {agent!r}: {error}") from error
        return {agent: mask for agent, mask in found.items() if mask is not None}

    def joint_mask(self, masks: Arrays) -> np.ndarray | None:
        """Join the agents' masks. An agent that has none may choose anything."""
        return np.concatenate(list((self._all_legal | masks).values())) if masks else None


def by_name(values: Mapping[Any, Value]) -> dict[str, Value]:
    return {str(agent): value for agent, value in values.items()}


def _blank(layout: Layout) -> Any:
    leaves = layout.leaves.items()
    return layout.unflatten({name: np.zeros(shape_of(leaf)) + getattr(leaf, "start", 0) for name, leaf in leaves})


@dataclass(frozen=True)
class MultiAgentSpec:
    """Describes the spaces and the teams of a PettingZoo env, as a `Spec` does the spaces for one agent."""

    env_spec: Spec  # of the joint env
    method: str
    teams: dict[str, list[str]]  # each team's agents; teams and agents are in the env's order
    agent_ids: bool
    critic_keys: list[str]

    @classmethod
    def from_config(cls, joint: Spec, config: MultiAgentConfig, critic_keys: Sequence[str]) -> "MultiAgentSpec":
        """Form the teams, and refuse agents that cannot share a policy."""
        agents = agent_specs(joint)
        spec = cls(joint, config.method, _teams(agents, config), config.agent_ids, list(critic_keys))
        is_happo = spec.method == "happo"
        if is_happo and spec.is_turn_based:
            raise BadInput(
                "data.multi_agent.method cannot be happo: its agents act at once, and data.env is turn-based."
            )
        if is_happo and CRITIC in spec.teams:
            raise BadInput(
                f"data.multi_agent.teams: under happo, {CRITIC!r} is the critic's name. Give the team another."
            )
        for team, (first, *others) in spec.teams.items():
            for agent in others:
                if is_happo:
                    raise BadInput(
                        f"data.multi_agent.teams puts {first} and {agent} in one team, but happo updates one agent at "
                        "a time, and a shared policy would move them all. Use mappo, or teams: each."
                    )
                if agents[agent] != agents[first]:
                    raise BadInput(
                        f"data.multi_agent.teams: {first} and {agent} cannot share the policy {team!r}. {first} has "
                        f"{agents[first]}, and {agent} has {agents[agent]}."
                    )
        return spec

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "MultiAgentSpec":
        return cls(Spec.from_dict(data["joint"]), *(data[name] for name in SETTINGS))

    @staticmethod
    def observations(joint: Spec) -> list[Space]:
        """Return the spaces whose entries `data.critic_keys` may name."""
        return [spec.observation for spec in agent_specs(joint).values()]

    @cached_property
    def agents(self) -> dict[str, Spec]:
        """Return each agent's spaces, with the critic's keys split off."""
        return {agent: spec.hiding(self.critic_keys) for agent, spec in agent_specs(self.env_spec).items()}

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Return the spaces of each team, and under HAPPO of the critic."""
        entries = entries_of(self.env_spec.observation)
        central = {STATE: entries[STATE]} if STATE in entries else {}
        if not central and not self.is_turn_based:  # in a game, the players who wait are not observed
            central = {AGENTS: entries[AGENTS]}
        firsts = {team: self.agents[members[0]] for team, members in self.teams.items()}
        if self.method == "happo":
            actors = {team: spec._replace(state=None, has_critic=False) for team, spec in firsts.items()}
            return actors | {CRITIC: Spec(None, None, Dict(self.deployed()[1].spaces | central))}
        specs = {}
        for team, spec in firsts.items():
            if self.agent_ids and len(self.teams[team]) > 1:
                spec = spec._replace(ids=len(self.teams[team]))
            if self.method == "mappo" and central:
                spec = spec._replace(state=Dict([*(spec.state or {}).items(), *central.items()]))
            specs[team] = spec
        return specs

    @cached_property
    def is_turn_based(self) -> bool:
        return TURN in entries_of(self.env_spec.observation)

    @property
    def streams(self) -> dict[str, tuple[Spec, int]]:
        """Return each team's spaces, and how many streams it has for each env."""
        return {team: (spec, len(self.teams.get(team, [team]))) for team, spec in self.specs.items()}

    def agent_returns(self, last_info: Mapping[str, Any]) -> list[float]:
        return [float(last_info[RETURNS][name]) for name in self.agents]

    def partial_returns(self, last_info: Mapping[str, Any]) -> dict[str, float]:
        """Sum an episode's return over each team's agents. In a turn-based game, also list each player's own."""
        groups = {name: [name] for name in self.agents if self.is_turn_based} | self.teams
        return {f"return/{name}": float(sum(map(last_info[RETURNS].get, members))) for name, members in groups.items()}

    def steps_per_stream(self, env_steps: int) -> int:
        """Return how many of an env's steps are each agent's, on average."""
        return math.ceil(env_steps / len(self.agents)) if self.is_turn_based else env_steps

    def deployed(self) -> tuple[Dict, Dict]:
        """Split the joint observation space into what the actors need and what only the critics do."""
        entries = entries_of(self.env_spec.observation)
        hidden = {STATE: entries.pop(STATE)} if STATE in entries else {}
        if states := [(agent, spec.state) for agent, spec in self.agents.items() if spec.state is not None]:
            hidden[AGENTS] = Dict(states)
        entries[AGENTS] = Dict([(agent, spec.observation) for agent, spec in self.agents.items()])
        return Dict(entries), Dict(hidden)

    def for_env(self, env: Spec) -> PolicySpec:
        return replace(self, env_spec=env) if AGENTS in entries_of(env.observation) else env

    def described(self) -> dict[str, object]:
        agents = agent_specs(self.env_spec)
        parts: dict[str, object] = {
            "the agents": list(agents),
            "data.critic_keys": self.critic_keys,
            "agents that act": "in turn" if self.is_turn_based else "at once",
        }
        for agent, spec in agents.items():
            parts |= {f"{agent}'s observations": spec.observation, f"{agent}'s actions": spec.action}
        parts |= {f"data.multi_agent.{key}": getattr(self, key) for key in ("method", "teams", "agent_ids")}
        return parts | {"the state": entries_of(self.env_spec.observation).get(STATE)}

    def to_dict(self) -> dict[str, Any]:
        return {"joint": self.env_spec.to_dict()} | {name: getattr(self, name) for name in SETTINGS}

    def __eq__(self, other: object) -> bool:
        """Compare the order of agents and teams too, since weights and memory are saved by position."""
        return (
            isinstance(other, MultiAgentSpec)
            and self.described() == other.described()
            and list(self.teams) == list(other.teams)
        )

    def __str__(self) -> str:
        teams = (f"{team} ({', '.join(agents)}) with {self.specs[team]}" for team, agents in self.teams.items())
        return f"{self.method} for {', '.join(agent_specs(self.env_spec))}, as {'; '.join(teams)}"


def _teams(agents: dict[str, Spec], config: MultiAgentConfig) -> dict[str, list[str]]:
    if isinstance(config.teams, Mapping):
        team_of = _named(list(agents), config.teams)
    elif config.teams == "shared":
        team_of = dict.fromkeys(agents, "shared")
    elif config.teams == "each" or config.method == "happo":
        team_of = {agent: agent for agent in agents}
    else:
        team_of = _by_stem(agents)
    return {team_of[first]: [agent for agent in agents if team_of[agent] == team_of[first]] for first in agents}


def _by_stem(agents: dict[str, Spec]) -> dict[str, str]:
    """Group agents by spaces and name stem. Teams that share a stem are named after their first agents."""
    stems = {agent: re.sub(r"[\W_]*\d+$", "", agent) or "agent" for agent in agents}
    firsts = {
        agent: next(other for other in agents if stems[other] == stems[agent] and agents[other] == spec)
        for agent, spec in agents.items()
    }
    kinds = Counter(stems[first] for first in set(firsts.values()))
    return {agent: stems[agent] if kinds[stems[agent]] == 1 else first for agent, first in firsts.items()}


def _named(agents: list[str], teams: Mapping[str, Any]) -> dict[str, str]:
    team_of: dict[str, str] = {}
    for team, members in teams.items():
        if not (str(team) and isinstance(members, list | tuple) and members):
            raise BadInput(f"data.multi_agent.teams: {team!r} must be a name with a list of agents, not {members!r}.")
        for agent in map(str, members):
            if agent not in agents:
                raise BadInput(f"data.multi_agent.teams: the env has no agent {agent!r}.{suggestion(agent, agents)}")
            if agent in team_of:
                raise BadInput(f"data.multi_agent.teams: {agent} is in both {team_of[agent]} and {team}.")
            team_of[agent] = str(team)
    if missing := [agent for agent in agents if agent not in team_of]:
        raise BadInput(f"data.multi_agent.teams leaves out {', '.join(missing)}.")
    return team_of
