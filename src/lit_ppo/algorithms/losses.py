"""The terms of PPO's and self-imitation's objectives, per step. All tensors are [L, M]."""

import torch
from torch import Tensor
from torch.nn import functional

from lit_ppo.support.distributed import stack_ranks, world_size

Number = float | Tensor  # a tensor if it is scheduled


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_range: Number) -> Tensor:
    """Return -min(r A, clip(r, 1 - eps, 1 + eps) A)  (Schulman et al. 2017, eq. 7)."""
    ratio = log_ratio.exp()
    # Where the clipped ratio differs from r, it has no gradient.
    clipped = ratio.detach().clamp(1 - clip_range, 1 + clip_range)  # type: ignore[arg-type]
    plain = ratio * advantage
    bound = clipped * advantage
    return -torch.where(plain > bound, bound, plain)  # at a tie, torch 2.14's clamp would halve the gradient


def value_error(
    value: Tensor, old_value: Tensor, target: Tensor, clip: float | None = None, huber_delta: float | None = None
) -> Tensor:
    """Return (V - G)^2, which turns linear beyond `huber_delta`.

    With `clip`, take the larger of that and the error of V clipped to within `clip` of its old value.
    """

    def error(estimate: Tensor) -> Tensor:
        if huber_delta is None:
            return functional.mse_loss(estimate, target, reduction="none")
        return 2 * huber(estimate - target, huber_delta)  # doubled, so that it changes only the tails

    if clip is None:
        return error(value)
    return torch.maximum(error(value), error(value.clamp(old_value - clip, old_value + clip)))


def huber(error: Tensor, delta: Number) -> Tensor:
    """Return e^2 / 2, which turns linear beyond `delta`. torch's own would read a scheduled `delta` on the host."""
    size = error.abs()
    return torch.where(size < delta, error.square() / 2, delta * (size - delta / 2))


def approx_kl(log_ratio: Tensor) -> Tensor:
    """Return r - 1 - ln r, whose mean estimates KL(old || new) and is never negative."""
    return log_ratio.expm1() - log_ratio


def is_clipped(log_ratio: Tensor, clip_range: Number) -> Tensor:
    """Return whether |r - 1| > eps."""
    return log_ratio.expm1().abs() > clip_range


def weighted(coef: Number, term: Tensor) -> Number:
    """Return coef * term. A coefficient of 0 leaves the term out of the backward pass."""
    return 0.0 if isinstance(coef, float) and coef == 0 else coef * term


def imitation_error(log_prob: Tensor, advantage: Tensor, max_nlogp: float | None) -> Tensor:
    """Return -d log pi(a|s), where d is the clipped advantage  (eq. 2)."""
    return advantage * (-log_prob if max_nlogp is None else (-log_prob).clamp(max=max_nlogp))


def shortfall_error(shortfall: Tensor, clip: float) -> Tensor:
    """Return D^2 / 2 for D = (R - V)+  (eq. 3). It turns linear beyond `clip`, so that its gradient is clipped too."""
    return huber(shortfall, clip)


def loss_weights(valid: Tensor, min_samples: int) -> Tensor:
    """Return each step's weight. After DDP's averaging, it is valid / max(valid steps of all ranks, min_samples)."""
    return valid * world_size() / stack_ranks(valid.sum()).sum().clamp(min=min_samples)


def within_limit(total: Number, limit: float) -> bool | Tensor:
    """Return whether a number or a tensor is at most `limit`, allowing for rounding: ten times 0.1 is within 1."""
    return total <= limit + 1e-6 * abs(limit)
