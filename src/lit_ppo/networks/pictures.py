"""Recognising images and grids, together called pictures, and their channel axis, and the CNNs that encode them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import shape_of
from lit_ppo.networks.config import ImageLayout, check_weights
from lit_ppo.networks.layers import orthogonal

IMAGE_SIDE = 36  # the smallest side that the Nature CNN accepts
GRID_SIDE = 3
# Channels, kernel, stride and padding of each convolution, then the width of the linear layer.
NATURE_CNN = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512  # Mnih et al. 2015
SMALL_CNN = [(16, 3, 1, 1), (32, 3, 2, 1)], 128


@dataclass(frozen=True)
class Picture:
    """An entry of shape [H, W], or [C, H, W] or [H, W, C], or a stack of either of the last two."""

    shape: tuple[int, ...]
    channels_last: bool

    @classmethod
    def of(cls, space: Space, layout: ImageLayout) -> "Picture | None":
        shape = shape_of(space)
        if layout == "flat" or not isinstance(space, Box | MultiBinary) or not 2 <= len(shape) <= 4:
            return None
        if len(shape) == 2:  # a table of numbers, unless it is plainly a grey image
            return cls(shape, False) if space.dtype == np.uint8 and min(shape) >= IMAGE_SIDE else None
        if layout != "auto":
            return cls(shape, layout == "channels_last")
        # Two equal neighbouring axes are the height and the width. Otherwise, the channels are at the shorter end.
        first, middle, last = shape[-3:]
        picture = cls(shape, first == middle or (middle != last and last <= first))
        return picture if min(picture.sides) >= GRID_SIDE else None

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def channels(self) -> int:
        """The number of channels, summed over all stacked frames."""
        return math.prod(self.shape) // math.prod(self.sides)

    @property
    def is_image(self) -> bool:
        return min(self.sides) >= IMAGE_SIDE

    def __str__(self) -> str:
        (height, width), kind = self.sides, "image" if self.is_image else "grid"
        layout = "channels_last" if self.channels_last else "channels_first"
        return f"{height} x {width} {kind} with {self.channels} channel{'s' * (self.channels > 1)} ({layout})"


class CNN(nn.Module):
    """The Nature CNN for an image, and a small one for a grid."""

    def __init__(self, picture: Picture) -> None:
        super().__init__()
        self.picture = picture
        convolutions, self.size = NATURE_CNN if picture.is_image else SMALL_CNN
        layers: list[nn.Module] = []
        channels, sides = picture.channels, picture.sides
        for outputs, kernel, stride, padding in convolutions:
            layers += [orthogonal(nn.Conv2d(channels, outputs, kernel, stride, padding)), nn.ReLU(inplace=True)]
            channels, sides = outputs, tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
        features = channels * math.prod(sides)
        check_weights(features * self.size, f"data.env's {picture}")
        self.layers = nn.Sequential(*layers, nn.Flatten(), orthogonal(nn.Linear(features, self.size)), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, -3) if self.picture.channels_last else x
        x = x.reshape(-1, self.picture.channels, *self.picture.sides)
        # With a pixel's channels side by side in memory, a step on the CPU takes a quarter less time.
        return self.layers(x.contiguous(memory_format=torch.channels_last) if self.picture.is_image else x)

    def summary(self) -> str:
        return f"{self.picture}, {'Nature' if self.picture.is_image else 'small'} CNN"
