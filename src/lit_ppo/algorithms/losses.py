"""The terms of PPO's objective, per step. All tensors are [L, M]; `Batch.mean` reduces them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MAX_RATIO = 100  # PPO-EWMA's cap on the probability ratio to the policy that acted


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """Return -min(r A, clip(r, 1 - eps, 1 + eps) A)  (Schulman et al. 2017, eq. 7)."""
    ratio = log_ratio.exp()
    clipped = ratio.detach().clamp(1 - clip_range, 1 + clip_range)  # where it differs from r, it has no gradient
    plain, bound = ratio * advantage, clipped * advantage
    return -torch.where(plain > bound, bound, plain)  # at a tie, torch 2.14's clamp would halve the gradient


def decoupled_surrogate(
    log_prob: Tensor, proximal: Tensor, behaviour: Tensor, advantage: Tensor, clip_range: float
) -> Tensor:
    """Return -(pi_p / pi_b) min(r A, clip(r, 1 - eps, 1 + eps) A), where r = pi / pi_p  (Hilton et al. 2022).

    The first three arguments are log-probabilities: under the current policy, the proximal one, and the one that acted.
    """
    behaviour = behaviour.maximum(log_prob.detach() - math.log(MAX_RATIO))
    eps = log_prob.new_zeros(()) + clip_range
    clipped = proximal + (log_prob - proximal).clamp((-eps.clamp(max=1)).log1p(), eps.log1p())
    return -torch.minimum((log_prob - behaviour).exp() * advantage, (clipped - behaviour).exp() * advantage)


def value_error(
    value: Tensor, old_value: Tensor, target: Tensor, clip: float | None = None, huber_delta: float | None = None
) -> Tensor:
    """Return (V - G)^2, which turns linear beyond `huber_delta`.

    With `clip`, take the larger of that and the error of V clipped to within `clip` of its old value.
    """

    def error(estimate: Tensor) -> Tensor:
        if huber_delta is None:
            return functional.mse_loss(estimate, target, reduction="none")
        # Doubled, so that turning Huber on changes only the tails.
        return 2 * functional.huber_loss(estimate, target, reduction="none", delta=huber_delta)

    if clip is None:
        return error(value)
    return torch.maximum(error(value), error(value.clamp(old_value - clip, old_value + clip)))


def approx_kl(log_ratio: Tensor) -> Tensor:
    """Return r - 1 - ln r, whose mean estimates KL(old || new) and is never negative."""
    return log_ratio.expm1() - log_ratio


def is_clipped(log_ratio: Tensor, clip_range: float) -> Tensor:
    """Return whether |r - 1| > eps."""
    return log_ratio.expm1().abs() > clip_range


def weighted(coef: float | Tensor, term: Tensor) -> float | Tensor:
    """Return coef * term. A coefficient of 0 leaves the term out of the backward pass."""
    return 0.0 if isinstance(coef, float) and coef == 0 else coef * term


def within_limit(total: Any, limit: float) -> Any:
    """Return whether a number or a tensor is at most `limit`, allowing for rounding: ten times 0.1 is within 1."""
    return total <= limit + 1e-6 * abs(limit)
