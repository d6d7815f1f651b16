"""Advantages and returns. Time comes first in all tensors."""

from torch import Tensor


def gae(reward: Tensor, value: Tensor, next_value: Tensor, ended: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016).

        delta_t = r_t + gamma V'_t - V_t        A_t = delta_t + gamma lambda (1 - ended_t) A_{t+1}

    `next_value` (V') is 0 after a termination, and the value of the episode's last observation after a truncation.
    """
    delta = reward + gamma * next_value - value
    decay = gamma * gae_lambda * (~ended).to(delta.dtype)
    return accumulate(delta.flip(0), decay.flip(0)).flip(0)


def discounted_returns(reward: Tensor, ended: Tensor, gamma: float) -> Tensor:
    """R_t = r_t + gamma (1 - ended_t) R_{t+1}."""
    return accumulate(reward.flip(0), gamma * (~ended).to(reward.dtype).flip(0)).flip(0)


def accumulate(terms: Tensor, decay: Tensor, start: Tensor | None = None) -> Tensor:
    """y_t = terms_t + decay_t y_{t-1}, where y_{-1} is `start`, or 0.

    Each round doubles the steps that y_t sums, so T steps take log2(T) rounds rather than T.
    """
    totals, decay, span = terms.clone(), decay.clone(), 1
    if start is not None:
        totals[:1] += decay[:1] * start
    while span < len(totals):
        totals[span:] += decay[span:] * totals[:-span]
        decay[span:] = decay[span:] * decay[:-span]
        span *= 2
    return totals
