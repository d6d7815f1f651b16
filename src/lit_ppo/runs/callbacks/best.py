"""Whether an evaluation's policy takes the place of the best so far."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lit_ppo.algorithms.losses import within_limit
from lit_ppo.rollout.evaluation import Verdict, is_clearly_negative

# An evaluation's mean `return` and each total that has a limit. `peak` holds the episodes' returns in the highest
# evaluation so far.
Standing = dict[str, Any]


def challenge(
    new: Standing, best: Standing | None, limits: Mapping[str, float], verdict: Verdict | None = None
) -> Standing | None:
    """Return the standing to keep with the new policy, or None if the earlier policy stays the best.

    A policy within every limit beats one that is not. Otherwise the later policy is kept unless it is clearly worse,
    since the highest of several noisy means is mostly the luckiest. It is compared with the peak rather than with the
    last that was kept, or a slow decline would never show. A referee's `verdict` takes the place of the returns.
    """
    if best is None:
        return new
    excess = _excess(new, limits)
    best_excess = _excess(best, limits)
    if excess or best_excess:
        return new if excess <= best_excess else None
    if verdict is not None:
        return new if verdict.is_best else None
    returns = new["peak"]
    peak = best.get("peak", [best["return"]])
    if is_clearly_negative(_differences(returns, peak)):
        return None
    return new | {"peak": max(returns, peak, key=fmean)}


def _excess(standing: Standing, limits: Mapping[str, float]) -> float:
    totals = ((standing.get(key) or 0.0, limit) for key, limit in limits.items())
    return sum(total - limit for total, limit in totals if not within_limit(total, limit))


def _differences(returns: Sequence[float], peak: Sequence[float]) -> list[float]:
    """Pair the episodes, which have the same seeds, unless their number has changed."""
    others = peak if len(peak) == len(returns) else [fmean(peak)] * len(returns)
    return [new - other for new, other in zip(returns, others, strict=True)]
