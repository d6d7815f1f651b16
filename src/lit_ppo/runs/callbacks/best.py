"""Whether an evaluation's policy takes the place of the best so far."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.rollout.evaluation import is_clearly_negative

# An evaluation's mean `return` and each total that has a limit. `peak` holds the episodes' returns in the highest
# evaluation so far, and `champion_since` is the step at which a game's policy took over.
Standing = dict[str, Any]


def challenge(new: Standing, best: Standing | None, limits: Mapping[str, float]) -> Standing | None:
    """Return the standing to keep with the new policy, or None if the earlier policy stays the best.

    A policy within every limit beats one that is not. Otherwise the later policy is kept unless it is clearly worse,
    since the highest of several noisy means is mostly the luckiest. It is compared with the peak rather than with the
    last that was kept, or a slow decline would never show.
    """
    if best is None:
        return new
    excess, best_excess = _excess(new, limits), _excess(best, limits)
    if excess or best_excess:
        return new if excess <= best_excess else None
    if "champion_since" in new | best:  # the return against a random player soon saturates, so a match has decided
        return new if "champion_since" in new else None
    returns, peak = new["peak"], best.get("peak", [best["return"]])
    if is_clearly_negative(_differences(returns, peak)):
        return None
    return new | {"peak": max(returns, peak, key=fmean)}


def _excess(standing: Standing, limits: Mapping[str, float]) -> float:
    totals = ((standing.get(key) or 0.0, limit) for key, limit in limits.items())
    return sum(total - limit for total, limit in totals if not within_limit(total, limit))


def _differences(returns: Sequence[float], peak: Sequence[float]) -> list[float]:
    """Pair the episodes, which have the same seeds, unless their number has changed."""
    others = peak if len(peak) == len(returns) else [fmean(peak)] * len(returns)
    return [own - other for own, other in zip(returns, others, strict=True)]
