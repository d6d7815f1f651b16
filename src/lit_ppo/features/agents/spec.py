"""Which agents share a policy, and what each team's actor and critic see."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from gymnasium.spaces import Dict

from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.features.agents.joint import AGENTS, RETURNS, STATE, agent_specs, is_joint, is_turn_based
from lit_ppo.runs.settings import MultiAgentConfig
from lit_ppo.support.errors import BadInput, suggestion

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

    @cached_property
    def agents(self) -> dict[str, Spec]:
        """Return each agent's spaces, with the critic's keys split off."""
        return {agent: spec.hiding(self.critic_keys) for agent, spec in agent_specs(self.joint).items()}

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Return the spaces of each team, and under HAPPO of the critic."""
        agents, seen = self.agents, cast(Dict, self.joint.observation)
        central = {STATE: seen[STATE]} if STATE in seen.spaces else {AGENTS: seen[AGENTS]}
        if self.is_turn_based:  # the players who wait are not observed
            central.pop(AGENTS, None)
        if self.method == "happo":
            actors = {team: agents[own]._replace(state=None, has_critic=False) for team, (own,) in self.teams.items()}
            return actors | {CRITIC: Spec(None, None, Dict(dict(self.deployed()[1]) | central))}
        specs = {}
        for team, members in self.teams.items():
            spec = agents[members[0]]._replace(ids=len(members) if self.agent_ids and len(members) > 1 else 0)
            state = Dict([*(spec.state or {}).items(), *central.items()])
            specs[team] = spec._replace(state=state) if self.method == "mappo" and state.spaces else spec
        return specs

    @property
    def env_spec(self) -> Spec:
        return self.joint

    @property
    def is_turn_based(self) -> bool:
        return is_turn_based(self.joint)

    @property
    def streams(self) -> dict[str, tuple[Spec, int]]:
        """Return each team's spaces, and how many streams it has for each env."""
        return {team: (own, len(self.teams.get(team, [team]))) for team, own in self.specs.items()}

    def agent_returns(self, last_info: Mapping[str, Any]) -> list[float]:
        return [float(last_info[RETURNS][name]) for name in self.agents]

    def partial_returns(self, last_info: Mapping[str, Any]) -> dict[str, float]:
        """Sum an episode's return over each team's agents. In a turn-based game, also list each player's own."""
        returns, players = last_info[RETURNS], {name: [name] for name in self.agents if self.is_turn_based}
        return {f"return/{name}": float(sum(map(returns.get, own))) for name, own in (players | self.teams).items()}

    def steps_per_stream(self, env_steps: int) -> int:
        """Return how many of an env's steps are each agent's, on average."""
        return math.ceil(env_steps / len(self.agents)) if self.is_turn_based else env_steps

    def deployed(self) -> tuple[Dict, Dict]:
        """Split the joint observation space into what the actors need and what only the critics do."""
        agents, entries = self.agents, dict(cast(Dict, self.joint.observation))
        hidden = {STATE: entries.pop(STATE)} if STATE in entries else {}
        if own := [(agent, spec.state) for agent, spec in agents.items() if spec.state is not None]:
            hidden[AGENTS] = Dict(own)
        entries[AGENTS] = Dict([(agent, spec.observation) for agent, spec in agents.items()])
        return Dict(entries), Dict(hidden)

    def to_dict(self) -> dict[str, Any]:
        return {"joint": self.joint.to_dict()} | {name: getattr(self, name) for name in SETTINGS}

    def __eq__(self, other: object) -> bool:
        """Compare the order of agents and teams too, since weights and memory are saved by position."""
        return isinstance(other, MultiAgentSpec) and self._identity() == other._identity()

    def _identity(self) -> tuple:
        agents, teams = list(agent_specs(self.joint)), list(self.teams.items())
        return self.joint, agents, teams, self.method, self.agent_ids, self.critic_keys

    def __str__(self) -> str:
        teams = (f"{team} ({', '.join(agents)}) with {self.specs[team]}" for team, agents in self.teams.items())
        return f"{self.method} for {', '.join(agent_specs(self.joint))}, as {'; '.join(teams)}"


def make_spec(
    spec: Spec, config: MultiAgentConfig, critic_keys: Sequence[str], actor_keys: Sequence[str] = ()
) -> Spec | MultiAgentSpec:
    """Return the spec that the policy is built from, given the env's. Refuse teams that cannot share a policy."""
    agents = agent_specs(spec) if is_joint(spec) else {"": spec}
    entries = {key for own in agents.values() if isinstance(own.observation, Dict) for key in own.observation}
    for setting, keys in {"data.critic_keys": critic_keys, "data.actor_keys": actor_keys}.items():
        for key in set(keys) - entries:
            has = f"has {', '.join(sorted(entries))}" if entries else "is not a Dict"
            raise BadInput(f"{setting} names {key!r}, but the observation {has}.{suggestion(key, entries)}")
    if actor_keys:
        critic_keys = sorted(entries - set(actor_keys))
    if not is_joint(spec):
        return spec.hiding(critic_keys)
    if config.method == "happo" and is_turn_based(spec):
        raise BadInput("data.multi_agent.method cannot be happo: its agents act at once, and data.env is turn-based.")
    teams = _teams(agents, config)
    for team, (first, *others) in teams.items():
        for agent in others:
            if config.method == "happo":
                raise BadInput(
                    f"data.multi_agent.teams puts {first} and {agent} in one team, but happo updates one agent at a "
                    "time, and a shared policy would move them all. Use mappo, or teams: each."
                )
            if agents[agent] != agents[first]:
                raise BadInput(
                    f"data.multi_agent.teams: {first} and {agent} cannot share the policy {team!r}. {first} has "
                    f"{agents[first]}, and {agent} has {agents[agent]}."
                )
    if config.method == "happo" and CRITIC in teams:
        raise BadInput(f"data.multi_agent.teams: under happo, {CRITIC!r} is the critic's name. Give the team another.")
    return MultiAgentSpec(spec, config.method, teams, config.agent_ids, list(critic_keys))


def describe_spec_mismatch(saved: Spec | MultiAgentSpec, now: Spec | MultiAgentSpec) -> str:
    """Return a sentence that names the first difference between a checkpoint's spaces and a run's."""
    before, after = _parts(saved), _parts(now)
    name = next((name for name, part in before.items() if after.get(name) != part), "")
    old, new = (before[name], after.get(name)) if name else (saved, now)
    source = "this run" if name.startswith("data.") else "data.env"
    return " ".join(f"The checkpoint was trained on {name} {old}, but {source} has {new}.".split())


def _parts(spec: Spec | MultiAgentSpec) -> dict[str, Any]:
    if not isinstance(spec, MultiAgentSpec):
        seen = {"observations": spec.observation, "actions": spec.action}
        return {"the agents": "[one]", "data.critic_keys": list(spec.state or ()), **seen}
    agents = agent_specs(spec.joint)
    parts: dict[str, Any] = {"the agents": list(agents), "data.critic_keys": spec.critic_keys}
    parts["agents that act"] = "in turn" if spec.is_turn_based else "at once"
    for agent, own in agents.items():
        parts |= {f"{agent}'s observations": own.observation, f"{agent}'s actions": own.action}
    parts |= {f"data.multi_agent.{key}": getattr(spec, key) for key in ("method", "teams", "agent_ids")}
    return parts | {"the state": cast(Dict, spec.joint.observation).spaces.get(STATE)}


def spec_from_dict(data: dict[str, Any]) -> Spec | MultiAgentSpec:
    if "joint" not in data:
        return Spec.from_dict(data)
    return MultiAgentSpec(Spec.from_dict(data["joint"]), *(data[name] for name in SETTINGS))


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


def _named(agents: list[str], teams: Mapping[Any, Any]) -> dict[str, str]:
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
