"""Scoring one team. If the agents play against each other, the sum of their returns says nothing of their skill."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from lit_ppo import BadInput, Step
from lit_ppo.features.agents.joint import REWARD, MultiAgentSpec
from lit_ppo.features.agents.policy import MultiAgentPolicy
from lit_ppo.toolkit import ALL_TEAMS, Acted, Episode, Player, Referee, Rules, score_episodes, suggestion

ZERO_SUM, OPPOSED = "zero-sum", "opposed"
ENOUGH_EPISODES = 8
STANDARD_ERRORS = 3.5  # this is asked after every rollout, so chance alone should hardly ever reach it
EXACT = 0.999  # a correlation that only rounding keeps from 1
PROBE_EPISODES, PROBE_STEPS = 64, 500


@dataclass(frozen=True)
class TeamReferee(Referee):
    """Scores the team that the rules name, and finds out whether the agents are rivals."""

    policy: MultiAgentPolicy

    def check(self) -> None:
        super().check()
        team, teams = self.rules.team, self.policy.spec.teams
        if team is not None and team not in (*teams, ALL_TEAMS):
            hint = suggestion(team, teams)
            raise BadInput(f"evaluation.team must be {ALL_TEAMS} or one of {', '.join(teams)}, not {team!r}.{hint}")

    def player(self, seeds: range) -> Player:
        return super().player(seeds) if self.rules.team is None else TeamPlayer(self.policy, seeds, self.rules)

    def describe(self) -> str:
        return "" if self.rules.team is None else f", for the team {self.rules.team}"

    def study(self, envs: VectorEnv, agent_returns: Collection[list[float]]) -> None:
        policy = self.policy
        if not agent_returns:  # a new run
            policy.note_env(replace(policy.env_notes, must_sample=False, needs_a_team=""))
        elif rivalry := rivalry_in(policy.spec, agent_returns):  # it stands, even if later episodes do not show it
            must_sample = rivalry == ZERO_SUM and policy.masks.applies  # a predictable choice could be exploited
            how = f"Set evaluation.team to one of {', '.join(policy.spec.teams)}, or to {ALL_TEAMS} for their sum."
            if len(policy.spec.teams) == 1:
                how = "To score one side, give it a team in data.multi_agent.teams, and set evaluation.team to that."
            why = "The agents are rivals, so their summed return says nothing of their skill."
            policy.note_env(replace(policy.env_notes, must_sample=must_sample, needs_a_team=f"{why} {how}"))

    def probe(self, envs: VectorEnv) -> None:
        prober = _Prober(self.policy, Rules(deterministic=False, max_steps=PROBE_STEPS))
        scores = score_episodes(prober, envs, range(PROBE_EPISODES))
        self.study(envs, [list(score.stats.values()) for score in scores])


class TeamPlayer(Player):
    """Scores an episode by the return of `rules.team`.

    Attributes:
        places: The indices of that team's agents, or of all if no team is named.
    """

    policy: MultiAgentPolicy

    def __init__(self, policy: MultiAgentPolicy, seeds: range, rules: Rules) -> None:
        super().__init__(policy, seeds, rules)
        self.places = _places(policy.spec, rules.team or "")
        self._paid: Tensor | float = 0.0  # [B, agents] so far, for an episode that is cut

    def __call__(self, step: Step, memory: Tensor | None) -> Acted:
        self._paid = self._paid + step.obs[REWARD]
        return super().__call__(step, memory)

    def returns(self, episode: Episode, cut_at: Step | None) -> list[float]:
        """Return each agent's return."""
        if cut_at is None:
            return self.policy.spec.agent_returns(episode.info)
        return (cut_at.obs[REWARD] + self._paid)[episode.env].tolist()

    def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
        returns = self.returns(episode, cut_at)
        return super().stats(episode, cut_at) | {"return": sum(returns[place] for place in self.places)}


class _Reporter(TeamPlayer):
    def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
        """Report only each agent's return."""
        return dict(zip(self.policy.spec.agents, self.returns(episode, cut_at), strict=True))


class _Prober(TeamReferee):
    def player(self, seeds: range) -> Player:
        return _Reporter(self.policy, seeds, self.rules)


def rivalry_in(spec: MultiAgentSpec, agent_returns: Collection[list[float]]) -> str:
    """Return ZERO_SUM or OPPOSED if these episodes' returns show that one side gains what another loses, or else ""."""
    by_agent = np.array([*agent_returns])  # [episodes, agents]
    stakes = np.abs(by_agent).sum(1)
    if stakes.any() and (np.abs(by_agent.sum(1)) <= 1e-6 * stakes).all():
        return ZERO_SUM
    if len(by_agent) < ENOUGH_EPISODES:
        return ""
    by_team = [by_agent[:, _places(spec, team)].sum(1) for team in spec.teams]
    found = {_between(first, second) for first, second in combinations(by_team, 2)}
    return next((kind for kind in (ZERO_SUM, OPPOSED) if kind in found), "")


def _places(spec: MultiAgentSpec, team: str) -> list[int]:
    return [place for place, agent in enumerate(spec.agents) if agent in spec.teams.get(team, spec.agents)]


def _between(first: np.ndarray, second: np.ndarray) -> str:
    """Compare two teams' returns over the same episodes."""
    if first.std() and second.std():
        correlation = np.corrcoef(first, second)[0, 1]
        if correlation < -EXACT:
            return ZERO_SUM
        if np.arctanh(min(correlation, EXACT)) * np.sqrt(len(first) - 3) < -STANDARD_ERRORS:  # Fisher's z
            return OPPOSED
    # As in tag, where the prey's own penalties hide the correlation.
    is_tag = first.min() >= 0 >= second.max() or second.min() >= 0 >= first.max()
    return OPPOSED if is_tag and (first * second).any() else ""
