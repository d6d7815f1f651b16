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
        opponent: As `evaluation.opponent`.
        team: As `evaluation.team`.
        default_horizon: Without `max_steps`, cut an episode here, unless the env's own time limit is longer.
    """

    deterministic: bool = True
    max_steps: int | None = None
    opponent: str = "random"
    team: str | None = None
    default_horizon: int = DEFAULT_HORIZON

    def horizon(self, time_limit: int | None) -> int:
        return self.max_steps or min(max(self.default_horizon, time_limit or 0), LONGEST_HORIZON)

    def but(self, **changes: bool | int | str | None) -> "Rules":
        """Return the rules with those of the changes that are not None."""
        given: dict[str, Any] = {name: value for name, value in changes.items() if value is not None}
        return replace(self, **given)
