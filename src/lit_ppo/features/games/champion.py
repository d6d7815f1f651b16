"""Choosing the best policy of a run by playing each against the best before it."""

from statistics import fmean
from typing import Any

from gymnasium.vector import VectorEnv

from lit_ppo.features.games.copies import frozen_copy, save_policy
from lit_ppo.features.games.match import player_for
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.evaluation import is_clearly_negative, score_episodes


class Champion:
    """Holds the best policy so far.

    A later policy replaces it unless it is clearly worse. Near perfect play, or in a game of luck, a few games could
    not show that the later one is better.
    """

    def __init__(self) -> None:
        self.saved: dict[str, Any] | None = None
        self.has_changed = False  # whether the last challenger took over

    def challenge(self, policy: Policy, envs: VectorEnv, seeds: range) -> float:
        """Play the best policy so far, and return the mean margin over it. Both sample, so that the games differ."""
        margins = [0.0]
        if self.saved is not None:
            opponent = frozen_copy(policy, self.saved)
            rules = policy.rules.but(deterministic=False)
            opponent.follow(rules)
            scores = score_episodes(policy, envs, seeds, rules, player=player_for(policy.spec, rules, opponent))
            margins = [score.stats["margin"] for score in scores]
        self.has_changed = not is_clearly_negative(margins)
        if self.has_changed:
            self.saved = save_policy(policy)
        return fmean(margins)
