"""The network's first stage, which has no weights: raw observations become floats of a moderate size."""

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from lit_ppo.core.padded_spaces import ITEMS, LINK, PRESENT, item_space
from lit_ppo.core.spaces import shape_of
from lit_ppo.core.types import Tensors
from lit_ppo.networks.config import ImageLayout
from lit_ppo.networks.normalizers import CLIP, Normalizer
from lit_ppo.networks.pictures import Picture
from lit_ppo.networks.scales import describe_image_scale, describe_number_scale
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import Moments
from lit_ppo.support.notices import warn_once

UNBOUNDED = 1e9  # many envs write their dtype's largest value for "no bound"
CHECKED_NUMBERS = 2**20


class Standardized(nn.Module):
    """Standardises each element with running statistics, or for an image or a grid, each channel."""

    def __init__(self, shape: tuple[int, ...], picture: Picture | None) -> None:
        super().__init__()
        self.shape = shape
        self.pooled: tuple[int, ...] = () if picture is None else (-3, -2) if picture.channels_last else (-2, -1)
        self.normalizer = Normalizer(
            tuple(1 if axis in self.pooled else n for axis, n in enumerate(shape, -len(shape)))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.normalizer(_rows(x, self.shape).float()).clamp_(-CLIP, CLIP)

    def observe(self, x: Tensor) -> None:
        samples = x.movedim(self.pooled, tuple(range(len(self.pooled))))
        self.normalizer.observe(Moments.of(samples.reshape(-1, *self.normalizer.mean.shape)))


class Stretched(nn.Module):
    """Maps an image from its bounds to [0, 1]. Until here it stays uint8."""

    scale: Tensor
    offset: Tensor

    def __init__(self, space: Box) -> None:
        super().__init__()
        low, high = (torch.tensor(bound.astype(float)) for bound in (space.low, space.high))
        scale = torch.where(high > low, 1 / (high - low), 1.0)  # for each number, since channels may differ
        self.register_buffer("scale", scale.float(), persistent=False)
        self.register_buffer("offset", (-low * scale).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.offset, x.reshape(-1, *self.scale.shape).float(), self.scale)


class Unscaled(nn.Module):
    def __init__(self, space: Space, is_index: bool = False) -> None:
        super().__init__()
        self.shape, self.is_index = shape_of(space), is_index or isinstance(space, Discrete | MultiDiscrete)

    def forward(self, x: Tensor) -> Tensor:
        x = _rows(x, self.shape)
        return x.long() if self.is_index else x.float()


class Inputs(nn.Module):
    """Scales each entry of an observation, and flattens its leading dimensions to one. Actor and critic share it."""

    def __init__(self, leaves: dict[str, Space], layout: ImageLayout, normalize: bool) -> None:
        super().__init__()
        # The items of a padded entry are scaled alike, and share their statistics.
        self._padded = {name: shape_of(leaf) for name, leaf in leaves.items() if ITEMS in name.split("/")}
        leaves = leaves | {name: _one_item(name, leaves[name]) for name in self._padded}
        self.entries = {name: _input_for(name, leaf, layout, normalize) for name, leaf in leaves.items()}
        self.parts = nn.ModuleList(self.entries.values())  # a ModuleDict would refuse names such as "keys" or "a.b"
        self._standardized = {name: part for name, part in self.entries.items() if isinstance(part, Standardized)}
        self.unchecked = [name for name, leaf in leaves.items() if isinstance(leaf, Box) and not name.endswith(LINK)]

    def forward(self, obs: Tensors) -> Tensors:
        scaled = {name: part(obs[name]) for name, part in self.entries.items() if name in obs}
        return scaled | {name: scaled[name].reshape(-1, *shape) for name, shape in self._padded.items() if name in obs}

    def observe(self, obs: Tensors, active: Tensor) -> None:
        """Add the active steps of all ranks to the statistics."""
        for name, part in self._standardized.items():
            part.observe(obs[name][self._is_real(name, obs, active)])
        if self.unchecked and active.any():
            self._check_scales(obs, active)

    def refresh(self) -> None:
        for part in self._standardized.values():
            part.normalizer.refresh()

    def _is_real(self, name: str, obs: Tensors, active: Tensor) -> Tensor:
        """Return which steps of an entry count, or which of their items if it is padded."""
        keys = name.split("/")
        for depth in (depth for depth, key in enumerate(keys) if key == ITEMS):
            active = active[..., None] & (obs["/".join([*keys[:depth], PRESENT])] > 0)
        return active

    def _check_scales(self, obs: Tensors, active: Tensor) -> None:
        """Warn of observations whose scale would prevent learning. It checks a sample of the first rollout."""
        for name in self.unchecked:
            if not len(steps := self._is_real(name, obs, active).nonzero()):
                continue
            part, stride = self.entries[name], 1 + obs[name].numel() // CHECKED_NUMBERS
            raw = obs[name][steps[::stride].unbind(1)]
            if isinstance(part, Stretched):
                problem = describe_image_scale(raw, part(raw))
            else:
                problem = describe_number_scale(raw, part.normalizer if isinstance(part, Standardized) else None)
            if problem:
                warn_once(f"The observation {name!r} {problem}")
                break  # one warning is enough, since other agents would repeat it
        self.unchecked = []


def _rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.dim() == len(shape) + 1 else x.reshape(-1, *shape)


def _one_item(name: str, leaf: Space) -> Space:
    for _ in range(name.split("/").count(ITEMS)):
        leaf = item_space(leaf)
    return leaf


def _input_for(name: str, space: Space, layout: ImageLayout, normalize: bool) -> nn.Module:
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary) or name.endswith(LINK):
        return Unscaled(space, is_index=name.endswith(LINK))
    if not isinstance(space, Box):
        raise BadInput(f"data.env: the observation {name!r} is a {type(space).__name__}, which is not supported.")
    picture = Picture.of(space, layout)
    if picture and picture.is_image and np.abs(np.array([space.low, space.high], float)).max() < UNBOUNDED:
        return Stretched(space)
    return Standardized(space.shape, picture) if normalize else Unscaled(space)
