"""Generalised state-dependent exploration (Raffin et al. 2021): noise that is smooth from one step to the next."""

import math

import torch
from gymnasium.spaces import Box
from torch import Tensor, distributions, nn
from torch.nn.functional import pad

from lit_ppo import ActionHead, BadInput, OutputLayer


class NoisyMean(distributions.Normal):
    """The distribution of mean + features @ (std * E), where the [F, A] matrix E is standard normal."""

    def __init__(self, mean: Tensor, features: Tensor, std: Tensor) -> None:
        with torch.autocast(mean.device.type, enabled=False):
            super().__init__(mean, (features.square() @ std.square()).sqrt(), validate_args=False)
        self.features, self.std = features, std

    def to_torch(self) -> distributions.Distribution:
        return distributions.Normal(self.loc, self.scale, validate_args=False)


class GSDEHead(ActionHead):
    """Each env keeps its noise matrix for `sample_every` steps.

    The initial log standard deviation is `log_std_init` if every feature has a magnitude of 1.
    """

    spaces = (Box,)

    def __init__(self, space: Box, features: int, log_std_init: float = 0.0, sample_every: int = 4) -> None:
        super().__init__(space, features)
        if type(sample_every) is not int or sample_every < 1:
            raise BadInput(f"model.network.head: sample_every must be a whole number above 0, not {sample_every!r}.")
        self.noise_steps, size = sample_every, math.prod(space.shape)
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
