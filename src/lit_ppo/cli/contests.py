"""What `tune` does where agents play against each other, and a return alone cannot rank their policies."""

from collections import defaultdict
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from lit_ppo.cli.fit import Fit
from lit_ppo.cli.scoring import Scoring
from lit_ppo.features.agents.rivals import TeamPlayer, how_to_name_a_team, rivalry_in
from lit_ppo.features.agents.spec import MultiAgentSpec
from lit_ppo.features.games.match import has_rivals
from lit_ppo.networks.rules import ALL, Rules
from lit_ppo.rollout.episodes import Episode
from lit_ppo.rollout.evaluation import score_episodes
from lit_ppo.runs.loading import load_policy
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.seeding import Stream, derive_seed
from lit_ppo.tools.experiments.finalists import Finalist
from lit_ppo.tools.experiments.search import no_score_for_rivals
from lit_ppo.types import Step

PROBE_EPISODES, PROBE_STEPS = 64, 500
GAMES = 100  # between two finalists, on each fresh seed


def refuse_rivals(built: Fit) -> None:
    """Play a few episodes with the untrained policy, so that rivals are refused before the search begins."""
    spec, found = built.datamodule.spec, []
    if not isinstance(spec, MultiAgentSpec) or spec.is_turn_based or built.run_config["evaluation"]["team"]:
        return

    class Observer(TeamPlayer):
        def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
            found.append(self.returns(episode, cut_at))
            return {}

    rules = Rules(deterministic=False, max_steps=PROBE_STEPS)
    score_episodes(built.model.policy, built.datamodule.open_envs(), range(PROBE_EPISODES), rules, player=Observer)
    if rivalry_in(spec, found):
        raise no_score_for_rivals(how_to_name_a_team(spec))


def play_each_other(finalists: list[Finalist], datamodule_class: Any) -> None:
    """In a turn-based game, give each finalist its margin over the others, since all may beat a random player."""

    def checkpoint(finalist: Finalist, seed: int) -> Path:
        return RunFolder(finalist.folder / str(seed)).last

    if len(finalists) < 2 or not (first := checkpoint(finalists[0], finalists[0].seeds[0])).exists():
        return
    policy = load_policy(first, trust=True)[0]
    if not has_rivals(policy.spec) or policy.rules.opponent == "self":
        return
    margins = defaultdict(list)
    for one, other in combinations(finalists, 2):
        for seed in one.seeds:
            opponent, start = str(checkpoint(other, seed)), derive_seed(seed, Stream.OPPONENT)
            # Both sample, so that the games differ. They take turns in every seat, whichever team is named.
            scoring = Scoring(
                checkpoint(one, seed), [], datamodule_class, True, opponent, deterministic=False, team=ALL
            )
            margin = fmean(score.stats["margin"] for score in scoring.play(range(start, start + GAMES)))
            margins[one.folder].append(margin)
            margins[other.folder].append(-margin)
    for finalist in finalists:
        finalist.margin = fmean(margins[finalist.folder])
