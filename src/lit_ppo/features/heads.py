"""Further heads for Box actions: `beta`, `squashed`, `gsde` and `bins`."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, distributions, nn
from torch.nn.functional import pad, softplus

from lit_ppo import ActionHead, OutputLayer
from lit_ppo.toolkit import Categorical, Gaussian, check_weights, count, gumbel_noise

BETA_EDGE = 1 - 1e-6  # the density at the bounds themselves is 0
TANH_EDGE = 0.995  # an action at its bound would need an infinite sample
LOG_STD_RANGE = (-20.0, 2.0)
NODES = 32  # of the Gauss-Hermite rule


class SymmetricBeta:
    """Beta(alpha, beta), stretched from [0, 1] to [-1, 1]."""

    def __init__(self, alpha: Tensor, beta: Tensor) -> None:
        self.unit = distributions.Beta(alpha, beta, validate_args=False)

    def sample(self) -> Tensor:
        return (2 * self.unit.sample() - 1).clamp(-BETA_EDGE, BETA_EDGE)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.unit.log_prob((action.clamp(-BETA_EDGE, BETA_EDGE) + 1) / 2) - math.log(2)

    def entropy(self) -> Tensor:
        return self.unit.entropy() + math.log(2)

    def to_torch(self) -> distributions.Distribution:
        return self.unit  # stretching does not change a KL divergence


class BetaHead(ActionHead):
    """A Beta distribution over the action's bounds (Chou et al. 2017), so that no action is clipped."""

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
        self.mode = mean
        self.nodes, self.weights = nodes, weights

    def log_prob(self, sample: Tensor) -> Tensor:
        return self.normal.log_prob(sample) - log_slope(sample)

    def entropy(self) -> Tensor:
        """Add the mean log-slope to the Gaussian's entropy. It has no formula, so it is integrated numerically."""
        points = self.normal.loc[..., None] + self.normal.scale[..., None] * self.nodes
        return self.normal.entropy() + (log_slope(points) * self.weights).sum(-1)

    def to_torch(self) -> distributions.Distribution:
        return self.normal  # the tanh does not change a KL divergence


class SquashedHead(ActionHead):
    """The tanh of a Gaussian whose deviation depends on the state, as in SAC (Haarnoja et al. 2018)."""

    spaces = (Box,)

    def __init__(self, space: Box, features: int, log_std_init: float = 0.0) -> None:
        super().__init__(space, features)
        self.size = math.prod(space.shape)
        self.log_std_init = log_std_init
        self.output = OutputLayer(features, 2 * self.size, gain=0.01)
        nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
        self.nodes: Tensor = nn.Buffer(torch.tensor(nodes).float(), persistent=False)
        self.weights: Tensor = nn.Buffer(torch.tensor(weights / weights.sum()).float(), persistent=False)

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
        return super().from_env(action).clamp(-TANH_EDGE, TANH_EDGE).atanh()


class NoisyMean(distributions.Normal):
    """The distribution of mean + features @ (std * E), where the [F, A] matrix E is standard normal."""

    def __init__(self, mean: Tensor, features: Tensor, std: Tensor) -> None:
        with torch.autocast(mean.device.type, enabled=False):
            super().__init__(mean, (features.square() @ std.square()).sqrt(), validate_args=False)
        self.features, self.std = features, std

    def entropy(self) -> Tensor:
        return Gaussian(self.loc[..., None], self.scale.log()[..., None]).entropy()

    def to_torch(self) -> distributions.Distribution:
        return distributions.Normal(self.loc, self.scale, validate_args=False)


class GSDEHead(ActionHead):
    """Generalised state-dependent exploration (Raffin et al. 2021): noise that is smooth from one step to the next.

    Each env keeps its noise matrix for `sample_every` steps. The initial log standard deviation is `log_std_init` if
    every feature has a magnitude of 1.
    """

    spaces = (Box,)

    def __init__(self, space: Box, features: int, log_std_init: float = 0.0, sample_every: int = 4) -> None:
        super().__init__(space, features)
        self.noise_steps = count("model.network.head: sample_every", sample_every)
        size = math.prod(space.shape)
        self.noise_size = (features + 1) * size  # for each env
        self.output = OutputLayer(features, size, gain=0.01)
        self.log_std = nn.Parameter(torch.full((features + 1, size), log_std_init - math.log(features + 1) / 2))

    def forward(self, features: Tensor, mask: Tensor | None) -> NoisyMean:
        # The features get no gradient from the noise. A constant feature keeps the standard deviation above 0.
        return NoisyMean(self.output(features), pad(features.detach().float(), (0, 1), value=1.0), self.log_std.exp())

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draw a matrix for each env, and repeat it over the steps. Moving it after that would copy each repeat."""
        matrices = torch.randn(shape[-1], *self.log_std.shape, generator=generator)
        return matrices.to(self.log_std.device).expand(*shape, -1, -1)

    def sample(self, distribution: NoisyMean, noise: Tensor) -> Tensor:
        return distribution.loc + (distribution.features[..., None] * distribution.std * noise).sum(-2)


class BinsHead(ActionHead):
    """For each number of the action, a choice among `bins` evenly spaced values (Tang and Agrawal 2020)."""

    spaces = (Box,)

    def __init__(self, space: Box, features: int, bins: int = 11) -> None:
        super().__init__(space, features)
        self.bins = count("model.network.head: bins", bins, low=2)
        self.size = math.prod(space.shape)
        check_weights(features * self.size * self.bins, "model.network.head: bins")
        self.output = OutputLayer(features, self.size * self.bins, gain=0.01)

    def forward(self, features: Tensor, mask: Tensor | None) -> Categorical:
        return Categorical(self.output(features).unflatten(-1, (self.size, self.bins)))

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return gumbel_noise((*shape, self.size, self.bins), generator)

    def sample(self, distribution: Categorical, noise: Tensor) -> Tensor:
        return (distribution.logits + noise).argmax(-1)

    def to_env(self, sample: Tensor) -> Tensor:
        return super().to_env(2 * sample / (self.bins - 1) - 1)

    def from_env(self, action: Tensor) -> Tensor:
        """Return the nearest bin."""
        position = (super().from_env(action).clamp(-1, 1) + 1) / 2
        return (position * (self.bins - 1)).round().long()
