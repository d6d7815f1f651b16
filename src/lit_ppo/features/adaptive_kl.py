"""A learning rate that follows the KL divergence, as in rsl_rl (Rudin et al. 2021)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lit_ppo import Schedule
from lit_ppo.toolkit import number, positive

KL = "ppo/approx_kl"


class AdaptiveKL(Schedule):
    """Adapts the learning rate after each minibatch, keeping it between `low` and `high`.

    The rate is divided by `factor` if the KL is above twice the target, and multiplied by `factor` if it is below half.
    """

    interval = "step"

    def __init__(self, target: float = 0.01, factor: float = 1.5, low: float = 1e-5, high: float = 1e-2) -> None:
        super().__init__()
        self.target = positive("model.schedules: adaptive_kl's target", target)
        self.factor = number("model.schedules: adaptive_kl's factor", factor, low=1)
        self.low = positive("model.schedules: adaptive_kl's low", low)
        self.high = number("model.schedules: adaptive_kl's high", high, low=low)
        # Keeping a multiple of the configured rate lets a callback, or a resume with another rate, take effect.
        self.multiple = 1.0
        self.initial = 0.0

    def forward(self, initial: float, progress: float) -> float:
        self.initial = initial
        return initial * self.multiple

    def observe(self, stats: Mapping[str, float]) -> None:
        if KL in stats and self.initial:
            rate, kl = torch.tensor([self.initial * self.multiple, stats[KL]], dtype=torch.float64)
            self.multiple = self.adapt(rate, {KL: kl}).item() / self.initial

    def adapt(self, value: Tensor, stats: Mapping[str, Tensor]) -> Tensor:
        if KL not in stats:  # a critic's own step
            return value
        rate = torch.where(stats[KL] < self.target / 2, value * self.factor, value)
        rate = torch.where(stats[KL] > 2 * self.target, value / self.factor, rate)
        return rate.clamp(self.low, self.high) * (value != 0)
