"""One head for each kind of action space: features to a distribution, and a sample to what the env takes."""

import math

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from lit_ppo.errors import BadInput
from lit_ppo.networks.config import check_weights
from lit_ppo.networks.distributions import Categorical, Gaussian, MultiCategorical
from lit_ppo.networks.layers import OutputLayer
from lit_ppo.spaces import choices_of, width_of

POLICY_GAIN = 0.01  # starts the policy near uniform
ILLEGAL = -1e9  # a logit whose probability is exactly 0. -inf would make the entropy NaN


class DiscreteHead(nn.Module):
    def __init__(self, space: Discrete, features: int) -> None:
        super().__init__()
        self.size, self.start = int(space.n), int(space.start)
        self.output = OutputLayer(features, self.size, POLICY_GAIN)

    def forward(self, features: Tensor, mask: Tensor | None) -> Categorical:
        return Categorical(_masked(self.output(features), mask))

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return _gumbel((*shape, self.size), generator)

    def to_env(self, sample: Tensor) -> Tensor:
        return sample + self.start if self.start else sample


class MultiDiscreteHead(nn.Module):
    """A MultiBinary is a MultiDiscrete of twos. Parts narrower than the widest are padded with illegal choices."""

    start: Tensor
    places: Tensor
    is_real: Tensor

    def __init__(self, space: MultiDiscrete | MultiBinary, features: int) -> None:
        super().__init__()
        self.shape = space.shape
        choices = torch.tensor(choices_of(space) or [2] * math.prod(self.shape))
        self.output = OutputLayer(features, int(choices.sum()), POLICY_GAIN)
        column = torch.arange(int(choices.max()))
        is_real = column < choices[:, None]
        self.size = is_real.numel()
        buffers = {
            "start": torch.tensor(np.array(getattr(space, "start", 0), int)),
            "places": ((choices.cumsum(0) - choices)[:, None] + column) * is_real,  # [parts, widest] in the output
            "is_real": is_real,
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, features: Tensor, mask: Tensor | None) -> MultiCategorical:
        logits = _masked(self.output(features), mask).index_select(-1, self.places.flatten())
        return MultiCategorical(_masked(logits.unflatten(-1, self.places.shape), self.is_real))

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return _gumbel((*shape, *self.places.shape), generator)

    def to_env(self, sample: Tensor) -> Tensor:
        return sample.view(sample.shape[:-1] + self.shape) + self.start


class BoxHead(nn.Module):
    """Samples live around [-1, 1], which is stretched over the bounds where both are finite. Integers are rounded."""

    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, space: Box, features: int, log_std_init: float) -> None:
        super().__init__()
        self.size, self.shape = math.prod(space.shape), space.shape
        self.output = OutputLayer(features, self.size, POLICY_GAIN)
        self.log_std = nn.Parameter(torch.full((self.size,), float(log_std_init)))

        self.rounds = space.low.dtype.kind != "f"
        low, high = (torch.tensor(bound.astype(float)).flatten() for bound in (space.low, space.high))
        largest = float(np.iinfo(np.int32).max if self.rounds else np.finfo(np.float32).max)  # written for "no bound"
        bounded = (low > -largest) & (high < largest)
        buffers = {
            "center": torch.where(bounded, (low + high) / 2, 0.0).float(),
            "radius": torch.where(bounded, (high - low + self.rounds) / 2, 1.0).float(),
            # Rounded inwards, or float32(0.1) would lie outside a float64 bound of 0.1.
            "low": torch.where(low.float() < low, low.float().nextafter(high.float()), low.float()),
            "high": torch.where(high.float() > high, high.float().nextafter(low.float()), high.float()),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, features: Tensor, mask: None) -> Gaussian:
        return Gaussian(self.output(features), self.log_std)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn(*shape, self.size, generator=generator)

    def to_env(self, sample: Tensor) -> Tensor:
        action = torch.addcmul(self.center, self.radius, sample)
        action = (action.round_() if self.rounds else action).clamp_(self.low, self.high)
        return action.view(sample.shape[:-1] + self.shape)


def head_for(name: str, space: Space, features: int, log_std_init: float) -> DiscreteHead | MultiDiscreteHead | BoxHead:
    check_weights(features * width_of(space), f"data.env's action {name!r}")
    if isinstance(space, Discrete):
        return DiscreteHead(space, features)
    if isinstance(space, MultiDiscrete | MultiBinary):
        return MultiDiscreteHead(space, features)
    if isinstance(space, Box):
        return BoxHead(space, features, log_std_init)
    raise BadInput(f"data.env: the action {name!r} is a {type(space).__name__}, which is not supported.")


def _masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits if mask is None else torch.where(mask, logits, ILLEGAL)


def _gumbel(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return -(-torch.rand(shape, generator=generator).clamp_(min=1e-20).log()).log()
