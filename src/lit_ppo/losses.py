"""The terms of PPO's objective, per step. All tensors are [L, M]; `Batch.mean` reduces them."""

import torch
from torch import Tensor
from torch.nn import functional


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """-min(r A, clip(r, 1 - eps, 1 + eps) A)  (Schulman et al. 2017, eq. 7)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


def value_error(
    value: Tensor, old_value: Tensor, target: Tensor, clip: float | None = None, huber_delta: float | None = None
) -> Tensor:
    """(V - G)^2, which turns linear beyond `huber_delta`.

    With `clip`, the worse of that and the same for a V held within `clip` of its old value, so that moving further
    gains nothing.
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
    """r - 1 - ln r, whose mean estimates KL(old || new) and is never negative."""
    return log_ratio.expm1() - log_ratio


def is_clipped(log_ratio: Tensor, clip_range: float) -> Tensor:
    """|r - 1| > eps."""
    return log_ratio.expm1().abs() > clip_range
