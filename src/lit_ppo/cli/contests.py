"""What `tune` does where agents play against each other, and a return alone cannot rank their policies."""

from collections import defaultdict
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from lit_ppo.cli.fit import Fit
from lit_ppo.cli.scoring import Scoring
from lit_ppo.networks.rules import ALL
from lit_ppo.runs.building import make_referee
from lit_ppo.runs.loading import load_policy
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.seeding import Stream, derive_seed
from lit_ppo.tools.experiments.finalists import Finalist
from lit_ppo.tools.experiments.search import no_score_for_rivals

GAMES = 100  # between two finalists, on each fresh seed


def refuse_rivals(built: Fit) -> None:
    """Play a few episodes with the untrained policy, so that rivals are refused before the search begins."""
    if not built.run_config["evaluation"]["team"]:
        make_referee(built.model.policy).probe(built.datamodule.open_envs())
        if advice := built.model.policy.env_notes.needs_a_team:
            raise no_score_for_rivals(advice)


def play_each_other(finalists: list[Finalist], datamodule_class: Any) -> None:
    """In a turn-based game, give each finalist its margin over the others, since all may beat a random player."""

    def checkpoint(finalist: Finalist, seed: int) -> Path:
        return RunFolder(finalist.folder / str(seed)).last

    if len(finalists) < 2 or not (first := checkpoint(finalists[0], finalists[0].seeds[0])).exists():
        return
    policy = load_policy(first, trust=True)[0]
    if not make_referee(policy).takes_opponent or policy.rules.opponent == "self":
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
