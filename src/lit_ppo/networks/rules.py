"""How a policy acts and is scored. The record is saved with the policy, so a score means the same everywhere."""

from dataclasses import dataclass, replace
from typing import Any

DEFAULT_HORIZON, LONGEST_HORIZON = 10_000, 100_000
ALL = "all"  # in place of a team: the sum over all agents


@dataclass(frozen=True)
class Rules:
    """Evaluation, `test`, `tune`, `load_agent` and the exports all go by these.

    Attributes:
        deterministic: Take the likeliest action rather than a sampled one.
        max_steps: Cut an episode after this many steps.
        opponent: Who controls the other players in a turn-based game: `random` or `self`.
        team: Whose return is the score, if the agents are rivals.
        default_horizon: Without `max_steps`, cut an episode here, unless the env's own time limit is longer.
    """

    deterministic: bool = True
    max_steps: int | None = None
    opponent: str = "random"
    team: str | None = None
    default_horizon: int = DEFAULT_HORIZON

    def horizon(self, time_limit: int | None) -> int:
        return self.max_steps or min(max(self.default_horizon, time_limit or 0), LONGEST_HORIZON)

    def but(self, **changes: Any) -> "Rules":
        """Return the rules with those of the changes that are not None."""
        return replace(self, **{name: value for name, value in changes.items() if value is not None})
