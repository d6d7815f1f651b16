"""Advantages and returns. Time comes first in all tensors."""

from torch import Tensor

from lit_ppo.seams import Estimator
from lit_ppo.support.imports import Choice
from lit_ppo.support.plugins import build_plugin


class GAE(Estimator):
    """Computes generalised advantage estimates (Schulman et al. 2016).

    delta_t = r_t + discount_t V_{t+1} - V_t        A_t = delta_t + discount_t lambda A_{t+1}        G_t = A_t + V_t
    """

    def __init__(self, each_pass: bool = False) -> None:
        super().__init__()
        self.each_pass = each_pass

    def forward(self, reward: Tensor, value: Tensor, discount: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        delta = reward + discount * value[1:] - value[:-1]
        advantage = discounted_returns(delta, discount * self.gae_lambda)
        return advantage, advantage + value[:-1]


def build_estimator(choice: Choice) -> Estimator:
    estimator = build_plugin("model.estimator", choice, Estimator)
    estimator.has_own_lambda = "gae_lambda" in vars(estimator) or estimator.gae_lambda != Estimator.gae_lambda
    return estimator


def discounted_returns(reward: Tensor, discount: Tensor) -> Tensor:
    """Return R_t = r_t + discount_t R_{t+1}."""
    return accumulate(reward.flip(0), discount.flip(0)).flip(0)


def accumulate(terms: Tensor, decay: Tensor, start: Tensor | None = None) -> Tensor:
    """Return y_t = terms_t + decay_t y_{t-1}, where y_{-1} is `start`, or 0.

    This is a parallel scan: each round doubles the number of steps that y_t sums, so T steps take log2(T) rounds.
    """
    totals, decay, span = terms.clone(), decay.clone(), 1
    if start is not None:
        totals[:1] += decay[:1] * start
    while span < len(totals):
        totals[span:] += decay[span:] * totals[:-span]
        decay[span:] = decay[span:] * decay[:-span]
        span *= 2
    return totals
