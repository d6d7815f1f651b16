"""Images and grids, together called pictures: recognising them, scaling an image, and the CNNs that encode them."""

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
from lit_ppo.support.distributed import gather

IMAGE_SIDE = 36  # the smallest side that the Nature CNN accepts
GRID_SIDE = 3
# Channels, kernel, stride and padding of each convolution, then the width of the linear layer.
NATURE_CNN = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512  # Mnih et al. 2015
SMALL_CNN = [(16, 3, 1, 1), (32, 3, 2, 1)], 128
FITTING = (0.01, 10.0)  # the share of its bounds that an image may span, for them to describe it
WILD = 0.02  # the share of a rollout's images whose range does not count

Range = tuple[float, float]
NOTHING: Range = (math.inf, -math.inf)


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
        height, width = self.sides
        kind = "image" if self.is_image else "grid"
        layout = "channels_last" if self.channels_last else "channels_first"
        return f"{height} x {width} {kind} with {self.channels} channel{'s' * (self.channels > 1)} ({layout})"


class Stretched(nn.Module):
    """Maps an image from its bounds to [0, 1]. Until here it stays uint8.

    If the pixels span far less or far more than the bounds, as a mask of 0 and 1 in bytes does, then the range that
    they have spanned so far takes the bounds' place.
    """

    scale: Tensor
    offset: Tensor

    def __init__(self, space: Box) -> None:
        super().__init__()
        self.space = space
        self.register_buffer("scale", torch.empty(space.shape), persistent=False)
        self.register_buffer("offset", torch.empty(space.shape), persistent=False)
        self.seen = NOTHING  # the range of the pixels so far
        self.has_fitting_bounds = False  # known once the pixels vary
        self._stretch(NOTHING)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.offset, x.reshape(-1, *self.scale.shape).float(), self.scale)

    def observe(self, images: Tensor, is_real: Tensor) -> None:
        """Widen the range by the images of all ranks. It takes effect at `refresh`."""
        if self.has_fitting_bounds:
            return
        pixels = images.reshape(*is_real.shape, -1)
        on_this_rank = self.seen
        if count := int(is_real.sum()):
            wild = min(1 + int(WILD * count), count // 2)
            lows, highs = (extreme(-1)[is_real].sort().values for extreme in (pixels.amin, pixels.amax))
            on_this_rank = (float(lows[wild]), float(highs[-1 - wild]))
        all_lows, all_highs = zip(self.seen, *gather(on_this_rank), strict=True)
        self.seen = (min(all_lows), max(all_highs))
        share = (self.seen[1] - self.seen[0]) / (float(self.space.high.max()) - float(self.space.low.min()) or 1.0)
        self.has_fitting_bounds = not _is_wide(self.stretched) and FITTING[0] <= share <= FITTING[1]

    def refresh(self) -> None:
        if not self.has_fitting_bounds and _is_wide(self.seen):
            self._stretch(self.seen)

    def ranges(self) -> list[float]:
        return [*self.stretched, *self.seen, self.has_fitting_bounds]

    def load_ranges(self, ranges: list[float] | None) -> None:
        ranges = ranges or [*NOTHING, *NOTHING, True]
        self._stretch((ranges[0], ranges[1]))
        self.seen = (ranges[2], ranges[3])
        self.has_fitting_bounds = bool(ranges[4])

    def _stretch(self, pixels: Range) -> None:
        """Map that range to [0, 1], or if it is empty, the bounds. Those may differ by channel."""
        self.stretched = pixels
        bounds = pixels if _is_wide(pixels) else (self.space.low.astype(float), self.space.high.astype(float))
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in bounds)
        scale = torch.where(high > low, 1 / (high - low), 1.0)
        self.scale.copy_(scale.float())
        self.offset.copy_((-low * scale).float())


def _is_wide(pixels: Range) -> bool:
    return pixels[1] > pixels[0]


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
            channels = outputs
            sides = tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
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
