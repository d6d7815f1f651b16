"""A Beta distribution over the action's bounds (Chou et al. 2017), so that no action is clipped."""

import math

from gymnasium.spaces import Box
from torch import Tensor, distributions
from torch.nn.functional import softplus

from lit_ppo import ActionHead, OutputLayer

EDGE = 1 - 1e-6  # the density at the bounds themselves is 0


class SymmetricBeta:
    """Beta(alpha, beta), stretched from [0, 1] to [-1, 1]."""

    def __init__(self, alpha: Tensor, beta: Tensor) -> None:
        self.unit = distributions.Beta(alpha, beta, validate_args=False)

    def sample(self) -> Tensor:
        return (2 * self.unit.sample() - 1).clamp(-EDGE, EDGE)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.unit.log_prob((action.clamp(-EDGE, EDGE) + 1) / 2) - math.log(2)

    def entropy(self) -> Tensor:
        return self.unit.entropy() + math.log(2)

    def to_torch(self) -> distributions.Distribution:
        return self.unit  # stretching does not change a KL divergence


class BetaHead(ActionHead):
    spaces = (Box,)

    def __init__(self, space: Box, features: int) -> None:
        super().__init__(space, features)
        self.output = OutputLayer(features, 2 * math.prod(space.shape), gain=0.01)

    def forward(self, features: Tensor, mask: Tensor | None) -> SymmetricBeta:
        return SymmetricBeta(*(1 + softplus(self.output(features))).chunk(2, dim=-1))  # above 1, so it has one peak

    def greedy(self, distribution: SymmetricBeta) -> Tensor:
        """Return the mode. The mean stays too far from the bounds for a task that needs full force."""
        alpha, beta = distribution.unit.concentration1, distribution.unit.concentration0
        return (alpha - beta) / (alpha + beta - 2).clamp(min=1e-6)
