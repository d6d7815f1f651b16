"""Which agents share a policy, and what each team's actor and critic see."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict

from lit_ppo import BadInput
from lit_ppo.features.agents.joint import AGENTS, RETURNS, STATE, TURN, agent_specs, entries_of
from lit_ppo.toolkit import MultiAgentConfig, PolicySpec, Spec, suggestion

CRITIC = "critic"  # HAPPO's central critic is updated as a team of its own
SETTINGS = ("method", "teams", "agent_ids", "critic_keys")  # the fields of `MultiAgentSpec` after `joint`


@dataclass(frozen=True)
class MultiAgentSpec:
    """Describes the spaces and the teams of a PettingZoo env, as a `Spec` does the spaces for one agent."""

    joint: Spec
    method: str
    teams: dict[str, list[str]]  # each team's agents; teams and agents are in the env's order
    agent_ids: bool
    critic_keys: list[str]

    @classmethod
    def from_config(cls, joint: Spec, config: MultiAgentConfig, critic_keys: Sequence[str]) -> "MultiAgentSpec":
        """Form the teams, and refuse agents that cannot share a policy."""
        agents = agent_specs(joint)
        spec = cls(joint, config.method, _teams(agents, config), config.agent_ids, list(critic_keys))
        if spec.method == "happo":
            spec._check_happo()
        for team, (first, *others) in spec.teams.items():
            for agent in others:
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
        return {agent: spec.hiding(self.critic_keys) for agent, spec in agent_specs(self.joint).items()}

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Return the spaces of each team, and under HAPPO of the critic."""
        entries = entries_of(self.joint.observation)
        if STATE in entries:
            central = {STATE: entries[STATE]}
        else:  # in a game, the players who wait are not observed
            central = {} if self.is_turn_based else {AGENTS: entries[AGENTS]}
        firsts = {team: self.agents[members[0]] for team, members in self.teams.items()}
        if self.method == "happo":
            actors = {team: spec._replace(state=None, has_critic=False) for team, spec in firsts.items()}
            _, hidden = self.deployed()
            return actors | {CRITIC: Spec(None, None, Dict(hidden.spaces | central))}
        specs = {}
        for team, spec in firsts.items():
            size = len(self.teams[team])
            if self.agent_ids and size > 1:
                spec = spec._replace(ids=size)
            if self.method == "mappo" and central:
                spec = spec._replace(state=Dict([*(spec.state or {}).items(), *central.items()]))
            specs[team] = spec
        return specs

    @property
    def env_spec(self) -> Spec:
        return self.joint

    @cached_property
    def is_turn_based(self) -> bool:
        return TURN in entries_of(self.joint.observation)

    @property
    def streams(self) -> dict[str, tuple[Spec, int]]:
        """Return each team's spaces, and how many streams it has for each env."""
        return {team: (spec, len(self.teams.get(team, [team]))) for team, spec in self.specs.items()}

    def agent_returns(self, last_info: Mapping[str, Any]) -> list[float]:
        return [float(last_info[RETURNS][name]) for name in self.agents]

    def partial_returns(self, last_info: Mapping[str, Any]) -> dict[str, float]:
        """Sum an episode's return over each team's agents. In a turn-based game, also list each player's own."""
        returns = last_info[RETURNS]
        players = {name: [name] for name in self.agents if self.is_turn_based}
        groups = players | self.teams
        return {f"return/{name}": float(sum(map(returns.get, members))) for name, members in groups.items()}

    def steps_per_stream(self, env_steps: int) -> int:
        """Return how many of an env's steps are each agent's, on average."""
        return math.ceil(env_steps / len(self.agents)) if self.is_turn_based else env_steps

    def deployed(self) -> tuple[Dict, Dict]:
        """Split the joint observation space into what the actors need and what only the critics do."""
        entries = entries_of(self.joint.observation)
        hidden = {STATE: entries.pop(STATE)} if STATE in entries else {}
        if states := [(agent, spec.state) for agent, spec in self.agents.items() if spec.state is not None]:
            hidden[AGENTS] = Dict(states)
        entries[AGENTS] = Dict([(agent, spec.observation) for agent, spec in self.agents.items()])
        return Dict(entries), Dict(hidden)

    def for_env(self, env: Spec) -> PolicySpec:
        return replace(self, joint=env) if AGENTS in entries_of(env.observation) else env

    def described(self) -> dict[str, object]:
        agents = agent_specs(self.joint)
        parts: dict[str, object] = {"the agents": list(agents), "data.critic_keys": self.critic_keys}
        parts["agents that act"] = "in turn" if self.is_turn_based else "at once"
        for agent, spec in agents.items():
            parts |= {f"{agent}'s observations": spec.observation, f"{agent}'s actions": spec.action}
        parts |= {f"data.multi_agent.{key}": getattr(self, key) for key in ("method", "teams", "agent_ids")}
        return parts | {"the state": entries_of(self.joint.observation).get(STATE)}

    def to_dict(self) -> dict[str, Any]:
        return {"joint": self.joint.to_dict()} | {name: getattr(self, name) for name in SETTINGS}

    def __eq__(self, other: object) -> bool:
        """Compare the order of agents and teams too, since weights and memory are saved by position."""
        return (
            isinstance(other, MultiAgentSpec)
            and self.described() == other.described()
            and list(self.teams) == list(other.teams)
        )

    def __str__(self) -> str:
        teams = (f"{team} ({', '.join(agents)}) with {self.specs[team]}" for team, agents in self.teams.items())
        return f"{self.method} for {', '.join(agent_specs(self.joint))}, as {'; '.join(teams)}"

    def _check_happo(self) -> None:
        if self.is_turn_based:
            raise BadInput(
                "data.multi_agent.method cannot be happo: its agents act at once, and data.env is turn-based."
            )
        for first, *others in self.teams.values():
            if others:
                raise BadInput(
                    f"data.multi_agent.teams puts {first} and {others[0]} in one team, but happo updates one agent at "
                    "a time, and a shared policy would move them all. Use mappo, or teams: each."
                )
        if CRITIC in self.teams:
            raise BadInput(
                f"data.multi_agent.teams: under happo, {CRITIC!r} is the critic's name. Give the team another."
            )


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
