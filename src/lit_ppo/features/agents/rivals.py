"""Agents that act at once and play against each other. The sum of their returns says nothing of their skill."""

from collections.abc import Collection
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from lit_ppo.features.agents.joint import REWARD
from lit_ppo.networks.policy import Policy
from lit_ppo.networks.rules import ALL, Rules
from lit_ppo.rollout.episodes import Episode
from lit_ppo.rollout.evaluation import Player
from lit_ppo.support.errors import BadInput, suggestion
from lit_ppo.types import Step

ZERO_SUM, OPPOSED = "zero-sum", "opposed"
ENOUGH_EPISODES = 8
STANDARD_ERRORS = 3.5  # this is asked after every rollout, so chance alone should hardly ever reach it
EXACT = 0.999  # a correlation that only rounding keeps from 1


def rivalry_in(spec: Any, agent_returns: Collection[list[float]]) -> str:
    """Return ZERO_SUM or OPPOSED if these episodes' returns show that one side gains what another loses, or else ""."""
    if not agent_returns or spec.is_turn_based:
        return ""
    by_agent = np.array([*agent_returns])  # [episodes, agents]
    stakes = np.abs(by_agent).sum(1)
    if stakes.any() and (np.abs(by_agent.sum(1)) <= 1e-6 * stakes).all():
        return ZERO_SUM
    if len(by_agent) < ENOUGH_EPISODES:
        return ""
    by_team = [by_agent[:, _places(spec, team)].sum(1) for team in spec.teams]
    found = {_between(first, second) for first, second in combinations(by_team, 2)}
    return next((kind for kind in (ZERO_SUM, OPPOSED) if kind in found), "")


def check_team(spec: Any, team: str | None) -> None:
    teams = getattr(spec, "teams", {})
    if team is None or (teams and team in (*teams, ALL)):
        return
    if not teams:
        raise BadInput("evaluation.team needs an env with several agents.")
    raise BadInput(
        f"evaluation.team must be {ALL} or one of {', '.join(teams)}, not {team!r}.{suggestion(team, teams)}"
    )


def how_to_name_a_team(spec: Any) -> str:
    if len(spec.teams) == 1:
        return "To score one side, give it a team in data.multi_agent.teams, and set evaluation.team to that."
    return f"Set evaluation.team to one of {', '.join(spec.teams)}, or to {ALL} for their sum."


class TeamPlayer(Player):
    """Scores an episode by the return of `rules.team`."""

    def __init__(self, policy: Policy, seeds: range, rules: Rules) -> None:
        super().__init__(policy, seeds, rules)
        self.team = rules.team
        self._paid: Tensor | float = 0.0  # [B, agents] so far, for an episode that is cut

    def __call__(self, step: Step, memory: Tensor | None) -> Any:
        self._paid = self._paid + step.obs[REWARD]
        return super().__call__(step, memory)

    def returns(self, episode: Episode, cut_at: Step | None) -> list[float]:
        """Return each agent's return."""
        if cut_at is None:
            return self.policy.spec.agent_returns(episode.info)
        return (cut_at.obs[REWARD] + self._paid)[episode.env].tolist()

    def places(self) -> list[int]:
        """Return the indices of the team's agents, or of all if no team is named."""
        return _places(self.policy.spec, self.team)

    def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
        returns = self.returns(episode, cut_at)
        return super().stats(episode, cut_at) | {"return": sum(returns[place] for place in self.places())}


def _places(spec: Any, team: str | None) -> list[int]:
    members = spec.teams.get(team, spec.agents)
    return [place for place, agent in enumerate(spec.agents) if agent in members]


def _between(first: np.ndarray, second: np.ndarray) -> str:
    """Compare two teams' returns over the same episodes."""
    if first.std() and second.std():
        correlation = np.corrcoef(first, second)[0, 1]
        if correlation < -EXACT:
            return ZERO_SUM
        if np.arctanh(min(correlation, EXACT)) * np.sqrt(len(first) - 3) < -STANDARD_ERRORS:  # Fisher's z
            return OPPOSED
    # As in tag, where the prey's own penalties hide the correlation.
    for gains, losses in ((first, second), (second, first)):
        if gains.min() >= 0 >= losses.max() and (gains * losses).any():
            return OPPOSED
    return ""
