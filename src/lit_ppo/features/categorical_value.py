"""A critic that classifies the return into bins: HL-Gauss (Farebrother et al. 2024)."""

import math

import torch
from torch import Tensor, nn

from lit_ppo import BadInput, OutputLayer, ValueHead
from lit_ppo.toolkit import check_weights, count, number, positive

KEY = "model.network.value_head"
STANDARD_LIMIT = 8.0  # in deviations of the returns


class CategoricalValue(ValueHead):
    """Predicts a logit for each bin, and is trained by cross-entropy. The value is the mean over the bins' centres.

    Args:
        bins: The number of bins, which divide [low, high] evenly.
        low: The lowest target that can be learnt. Both ends must be given if the targets are not standardised.
        high: The highest one.
        smoothing: The deviation of the Gaussian that spreads a target over the bins, in bin widths.
    """

    def __init__(
        self,
        features: int,
        bins: int = 101,
        low: float | None = None,
        high: float | None = None,
        smoothing: float = 0.75,
        normalize_values: bool = True,
    ) -> None:
        super().__init__()
        if not normalize_values and None in (low, high):
            raise BadInput(f"{KEY}: without model.normalize_values, give the returns' range as init_args low and high.")
        low = number(f"{KEY}: low", -STANDARD_LIMIT if low is None else low, -math.inf)
        high = number(f"{KEY}: high", STANDARD_LIMIT if high is None else high, -math.inf)
        bins = count(f"{KEY}: bins", bins, low=2)
        check_weights(features * bins, f"{KEY}: bins")
        self.std = positive(f"{KEY}: smoothing", smoothing) * positive(f"{KEY}: high - low", high - low) / bins
        self.output = OutputLayer(features, bins, gain=0.01)
        self.edges: Tensor = nn.Buffer(torch.linspace(low, high, bins + 1))

    def forward(self, features: Tensor) -> Tensor:
        return self.output(features)

    def value(self, prediction: Tensor) -> Tensor:
        centres = (self.edges[:-1] + self.edges[1:]) / 2
        return (prediction.softmax(-1) * centres).sum(-1)

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        target = target.clamp(self.edges[0], self.edges[-1])
        below = torch.erf((self.edges - target[..., None]) / (math.sqrt(2) * self.std))  # the Gaussian's CDF, rescaled
        shares = below.diff(dim=-1) / (below[..., -1:] - below[..., :1])
        return -(shares * prediction.log_softmax(-1)).sum(-1)
