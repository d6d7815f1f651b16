"""Advantages, returns and the scale of rewards. Time comes first in all tensors."""

import torch
from torch import Tensor

from lit_ppo.algorithms.losses import Number
from lit_ppo.networks.normalizers import CLIP, ReturnNormalizer
from lit_ppo.seams import Estimator
from lit_ppo.support.moments import samples_at
from lit_ppo.types import Step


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


def bootstrapped(reward: Tensor, final_value: Tensor, ended: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the reward and the discount for a return that ends with its episode.

    `final_value` is the value of the final observation where an episode was truncated, and 0 elsewhere.
    """
    return reward + gamma * final_value, gamma * (~ended).float()


def standardized(advantage: Tensor, mean: Number, std: Number, bound: Number) -> Tensor:
    """Return (A - mean) / std, clipped to within `bound` of 0."""
    return ((advantage - mean) / std).clamp(min=-bound).clamp(max=bound)


def discounted_returns(reward: Tensor, discount: Tensor) -> Tensor:
    """Return R_t = r_t + discount_t R_{t+1}."""
    return accumulate(reward.flip(0), discount.flip(0)).flip(0)


def accumulate(terms: Tensor, decay: Tensor, start: Tensor | None = None) -> Tensor:
    """Return y_t = terms_t + decay_t y_{t-1}, where y_{-1} is `start`, or 0.

    This is a parallel scan: each round doubles the number of steps that y_t sums, so T steps take log2(T) rounds.
    """
    totals, decay = terms.clone(), decay.clone()
    if start is not None:
        totals[:1] += decay[:1] * start
    span = 1
    while span < len(totals):
        totals[span:] += decay[span:] * totals[:-span]
        decay[span:] = decay[span:] * decay[:-span]
        span *= 2
    return totals


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return so far, for `normalize_rewards`.

    The statistics are in `normalizer`, which belongs to the policy. Only each stream's return so far is kept here.
    """

    def __init__(self, normalizer: ReturnNormalizer, gamma: float) -> None:
        self.normalizer = normalizer
        self.gamma = gamma
        self.returns = torch.zeros(1)

    def __call__(self, reward: Tensor, step: Step) -> Tensor:
        """Update the statistics with [T, B] rewards, and return them scaled and clipped."""
        decay = (self.gamma * (~step.first).float()).where(step.active, 1.0)
        returns = accumulate(reward, decay, self.returns.to(reward.device))
        self.normalizer.observe_rewards(samples_at(step.active, reward))
        self.normalizer.observe(samples_at(step.active, returns))
        statistics = self.normalizer.statistics
        self.returns = statistics.clip(returns[-1]).cpu()  # or a wild reward would stay in them for many rollouts
        if statistics.std > statistics.fixed_floor:  # returns that never vary have no scale to divide by
            self.normalizer.refresh()
        return (reward / self.normalizer.std).clamp(-CLIP, CLIP)

    def drop_unfinished(self) -> None:
        self.returns = torch.zeros(1)

    def state_dict(self) -> dict[str, Tensor]:
        return {"returns": self.returns}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.returns = state["returns"]
