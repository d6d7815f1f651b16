"""The tanh of a Gaussian whose deviation depends on the state, as in SAC (Haarnoja et al. 2018)."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, distributions
from torch.nn.functional import softplus

from lit_ppo import ActionHead, OutputLayer

LOG_STD_RANGE = (-20.0, 2.0)
EDGE = 0.995  # an action at its bound would need an infinite sample
NODES = 32  # of the Gauss-Hermite rule


def log_slope(x: Tensor) -> Tensor:
    """Return log(1 - tanh(x)^2), in a form that stays finite where tanh(x) rounds to 1."""
    return 2 * (math.log(2) - x - softplus(-2 * x))


class SquashedGaussian:
    """A Gaussian followed by tanh.

    Samples are kept from before the tanh, which cannot be inverted accurately near the bounds. `log_prob` and `entropy`
    are those of the action after the tanh.
    """

    def __init__(self, mean: Tensor, std: Tensor, nodes: Tensor, weights: Tensor) -> None:
        self.normal = distributions.Normal(mean, std, validate_args=False)
        self.mode, self.nodes, self.weights = mean, nodes, weights

    def log_prob(self, sample: Tensor) -> Tensor:
        return self.normal.log_prob(sample) - log_slope(sample)

    def entropy(self) -> Tensor:
        """Add the mean log-slope to the Gaussian's entropy. It has no formula, so it is integrated numerically."""
        points = self.normal.loc[..., None] + self.normal.scale[..., None] * self.nodes
        return self.normal.entropy() + (log_slope(points) * self.weights).sum(-1)

    def to_torch(self) -> distributions.Distribution:
        return self.normal  # the tanh does not change a KL divergence


class SquashedHead(ActionHead):
    spaces = (Box,)
    nodes: Tensor
    weights: Tensor

    def __init__(self, space: Box, features: int, log_std_init: float = 0.0) -> None:
        super().__init__(space, features)
        self.size, self.log_std_init = math.prod(space.shape), log_std_init
        self.output = OutputLayer(features, 2 * self.size, gain=0.01)
        nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
        self.register_buffer("nodes", torch.tensor(nodes).float(), persistent=False)
        self.register_buffer("weights", torch.tensor(weights / weights.sum()).float(), persistent=False)

    def forward(self, features: Tensor, mask: Tensor | None) -> SquashedGaussian:
        mean, log_std = self.output(features).chunk(2, dim=-1)
        std = (log_std + self.log_std_init).clamp(*LOG_STD_RANGE).exp()
        return SquashedGaussian(mean, std, self.nodes, self.weights)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn(*shape, self.size, generator=generator)

    def sample(self, distribution: SquashedGaussian, noise: Tensor) -> Tensor:
        return distribution.normal.loc + distribution.normal.scale * noise

    def to_env(self, sample: Tensor) -> Tensor:
        return super().to_env(sample.tanh())

    def from_env(self, action: Tensor) -> Tensor:
        return super().from_env(action).clamp(-EDGE, EDGE).atanh()
