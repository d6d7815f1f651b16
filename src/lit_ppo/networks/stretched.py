"""Scaling an image to [0, 1]."""

import math

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from lit_ppo.support.distributed import gather

FITTING = (0.01, 10.0)  # the share of its bounds that an image may span, for them to describe it
WILD = 0.02  # the share of a rollout's images whose range does not count

Range = tuple[float, float]
NOTHING: Range = (math.inf, -math.inf)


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
        pixels, own = images.reshape(*is_real.shape, -1), self.seen
        if count := int(is_real.sum()):
            wild = min(1 + int(WILD * count), count // 2)
            lows, highs = (extreme(-1)[is_real].sort().values for extreme in (pixels.amin, pixels.amax))
            own = (float(lows[wild]), float(highs[-1 - wild]))
        all_lows, all_highs = zip(self.seen, *gather(own), strict=True)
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
        self.seen, self.has_fitting_bounds = (ranges[2], ranges[3]), bool(ranges[4])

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
