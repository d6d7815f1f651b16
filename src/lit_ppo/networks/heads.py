"""One head for each kind of action space: features to a distribution, and a sample to what the env takes."""

import math

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from lit_ppo.errors import BadInput
from lit_ppo.networks.distributions import Categorical, Gaussian
from lit_ppo.networks.layers import OutputLayer

POLICY_GAIN = 0.01  # starts the policy near uniform


class DiscreteHead(nn.Module):
    def __init__(self, space: Discrete, features: int) -> None:
        super().__init__()
        self.size, self.start = int(space.n), int(space.start)
        self.output = OutputLayer(features, self.size, POLICY_GAIN)

    def forward(self, features: Tensor) -> Categorical:
        return Categorical(self.output(features))

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        uniform = torch.rand(*shape, self.size, generator=generator).clamp_(min=1e-20)
        return -(-uniform.log()).log()

    def to_env(self, sample: Tensor) -> Tensor:
        return sample + self.start if self.start else sample


class BoxHead(nn.Module):
    """Samples live around [-1, 1], which is stretched over the bounds where both are finite."""

    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, space: Box, features: int, log_std_init: float) -> None:
        super().__init__()
        self.size, self.shape = math.prod(space.shape), space.shape
        self.output = OutputLayer(features, self.size, POLICY_GAIN)
        self.log_std = nn.Parameter(torch.full((self.size,), float(log_std_init)))

        largest = float(np.finfo(np.float32).max)  # many envs write this for "no bound"
        low, high = (
            torch.tensor(x, dtype=torch.float64).flatten().clamp(-largest, largest) for x in (space.low, space.high)
        )
        bounded = (low > -largest) & (high < largest)
        buffers = {
            "center": torch.where(bounded, (low + high) / 2, 0.0).float(),
            "radius": torch.where(bounded, (high - low) / 2, 1.0).float(),
            # Rounded inwards, or float32(0.1) would lie outside a float64 bound of 0.1.
            "low": torch.where(low.float() < low, low.float().nextafter(high.float()), low.float()),
            "high": torch.where(high.float() > high, high.float().nextafter(low.float()), high.float()),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, features: Tensor) -> Gaussian:
        return Gaussian(self.output(features), self.log_std)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn(*shape, self.size, generator=generator)

    def to_env(self, sample: Tensor) -> Tensor:
        action = torch.addcmul(self.center, self.radius, sample).clamp_(self.low, self.high)
        return action.view(sample.shape[:-1] + self.shape)


def head_for(name: str, space: Space, features: int, log_std_init: float) -> DiscreteHead | BoxHead:
    if isinstance(space, Discrete):
        return DiscreteHead(space, features)
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return BoxHead(space, features, log_std_init)
    raise BadInput(f"data.env: the action {name!r} is a {space}. Discrete and real-valued Box actions are supported.")
