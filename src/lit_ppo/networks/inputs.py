"""The network's first stage, which has no weights: raw observations become floats of a moderate size."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import Layout, shape_of
from lit_ppo.envs.spaces.padded_spaces import ITEMS, LINK, PRESENT, item_space
from lit_ppo.networks.config import ImageLayout
from lit_ppo.networks.normalizers import CLIP, Normalizer
from lit_ppo.support.distributed import gather
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import RunningMoments, samples_at
from lit_ppo.types import Tensors

IMAGE_SIDE = 36  # the smallest side that the Nature CNN accepts
GRID_SIDE = 3
FITTING = (0.01, 10.0)  # the share of its bounds that an image may span, for them to describe it
WILD = 0.02  # the share of a rollout's images whose range does not count

NOTHING = (math.inf, -math.inf)  # the range of no pixels
UNBOUNDED = 1e9  # many envs write their dtype's largest value for "no bound"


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

    def __init__(self, space: Box) -> None:
        super().__init__()
        self.space = space
        self.shape = space.shape
        self.scale: Tensor = nn.Buffer(torch.empty(space.shape), persistent=False)
        self.offset: Tensor = nn.Buffer(torch.empty(space.shape), persistent=False)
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

    def load_ranges(self, ranges: list[float]) -> None:
        self._stretch((ranges[0], ranges[1]))
        self.seen = (ranges[2], ranges[3])
        self.has_fitting_bounds = bool(ranges[4])

    def _stretch(self, pixels: tuple[float, float]) -> None:
        """Map that range to [0, 1], or if it is empty, the bounds. Those may differ by channel."""
        self.stretched = pixels
        bounds = pixels if _is_wide(pixels) else (self.space.low.astype(float), self.space.high.astype(float))
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in bounds)
        scale = torch.where(high > low, 1 / (high - low), 1.0)
        self.scale.copy_(scale.float())
        self.offset.copy_((-low * scale).float())


def _is_wide(pixels: tuple[float, float]) -> bool:
    return pixels[1] > pixels[0]


class Standardized(nn.Module):
    """Standardises each element with running statistics, or for an image or a grid, each channel."""

    def __init__(self, space: Box, picture: Picture | None) -> None:
        super().__init__()
        self.shape = shape = space.shape
        self.pooled: tuple[int, ...] = () if picture is None else (-3, -2) if picture.channels_last else (-2, -1)
        pooled_shape = tuple(1 if axis in self.pooled else n for axis, n in enumerate(shape, -len(shape)))
        # The mean comes out before a value is rounded to float32, or a large offset would swallow its changes.
        dtype = torch.float32 if np.can_cast(space.low.dtype, np.float32) else torch.float64
        self.normalizer = Normalizer(RunningMoments(pooled_shape, across_ranks=True, ignores_rare=True), dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = _rows(x, self.shape).to(self.normalizer.mean.dtype)
        return self.normalizer(x).clamp_(-CLIP, CLIP).float()

    def observe(self, x: Tensor) -> None:
        if self.pooled:
            x = x.movedim(self.pooled, tuple(range(len(self.pooled))))
        self.normalizer.statistics.observe(x.reshape(-1, *self.normalizer.mean.shape))

    def refresh(self) -> None:
        self.normalizer.refresh()


class Unscaled(nn.Module):
    def __init__(self, space: Space, is_index: bool = False) -> None:
        super().__init__()
        self.shape = shape_of(space)
        self.is_index = is_index

    def forward(self, x: Tensor) -> Tensor:
        x = _rows(x, self.shape)
        return x.long() if self.is_index else x.float()


class Inputs(nn.Module):
    """Scales each entry of an observation, and flattens its leading dimensions to one. Actor and critic share it."""

    def __init__(self, leaves: dict[str, Space], layout: ImageLayout, normalize: bool) -> None:
        super().__init__()
        # The items of a padded entry are scaled alike, and share their statistics.
        self._padded = {name: shape_of(leaf) for name, leaf in leaves.items() if ITEMS in name.split("/")}
        self.entries = {name: _input_for(name, leaf, layout, normalize) for name, leaf in leaves.items()}
        self.parts = nn.ModuleList(self.entries.values())  # a ModuleDict would refuse names such as "keys" or "a.b"
        self.frozen: set[str] = set()  # the entries whose statistics do not change
        self._images = {name: part for name, part in self.entries.items() if isinstance(part, Stretched)}

    def forward(self, obs: Tensors) -> Tensors:
        scaled = {name: part(obs[name]) for name, part in self.entries.items() if name in obs}
        return scaled | {name: scaled[name].reshape(-1, *shape) for name, shape in self._padded.items() if name in obs}

    def observe(self, obs: Tensors, active: Tensor) -> None:
        """Add the active steps of all ranks to the statistics."""
        for name, part in self._adapting().items():
            is_real = self._is_real(name, obs, active)
            if isinstance(part, Stretched):
                part.observe(obs[name], is_real)
            else:
                part.observe(samples_at(is_real, obs[name]))

    def refresh(self) -> None:
        for part in self._adapting().values():
            part.refresh()

    def copy_statistics(self, other: "Inputs", names: set[str]) -> bool:
        """Scale these entries as `other` does, if it has any of the same name and shape. Return whether it has."""
        shared = [
            name for name in names & other.entries.keys() if self.entries[name].shape == other.entries[name].shape
        ]
        for name in sorted(shared):
            ours, theirs = self.entries[name], other.entries[name]
            if type(ours) is not type(theirs):
                raise BadInput(
                    f"The weights were trained with the observation {name!r} {type(theirs).__name__.lower()}, but in "
                    f"this run it is {type(ours).__name__.lower()}. Check model.normalize_observations and its space."
                )
            ours.load_state_dict(theirs.state_dict())
            if name in self._images:
                self._images[name].load_ranges(other._images[name].ranges())
        return bool(shared)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([image.ranges() for image in self._images.values()], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        """Give each image its ranges. Without any, they all go by their bounds."""
        for index, image in enumerate(self._images.values()):
            image.load_ranges(state[index].tolist() if len(state) else [*NOTHING, *NOTHING, True])

    def _adapting(self) -> dict[str, Standardized | Stretched]:
        parts = ((name, part) for name, part in self.entries.items() if name not in self.frozen)
        return {name: part for name, part in parts if isinstance(part, Standardized | Stretched)}

    def _is_real(self, name: str, obs: Tensors, active: Tensor) -> Tensor:
        """Return which steps of an entry count, or which of their items if it is padded."""
        keys = name.split("/")
        for depth in (depth for depth, key in enumerate(keys) if key == ITEMS):
            active = active[..., None] & (obs["/".join([*keys[:depth], PRESENT])] > 0)
        return active


def example_observations(leaves: dict[str, Space]) -> Tensors:
    """Make two valid observations without drawing from any generator."""
    starts = {name: np.full((2, *shape_of(leaf)), getattr(leaf, "start", 0)) for name, leaf in leaves.items()}
    return {name: torch.as_tensor(Layout(leaves[name], "obs").flatten(part)["obs"]) for name, part in starts.items()}


def _rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.dim() == len(shape) + 1 else x.reshape(-1, *shape)


def _input_for(name: str, space: Space, layout: ImageLayout, normalize: bool) -> nn.Module:
    for _ in range(name.split("/").count(ITEMS)):
        space = item_space(space)
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary) or name.endswith(LINK):
        return Unscaled(space, is_index=name.endswith(LINK) or not isinstance(space, MultiBinary))
    if not isinstance(space, Box):
        raise BadInput(f"data.env: the observation {name!r} is a {type(space).__name__}, which is not supported.")
    picture = Picture.of(space, layout)
    if picture and picture.is_image and np.abs(np.array([space.low, space.high], float)).max() < UNBOUNDED:
        return Stretched(space)
    return Standardized(space, picture) if normalize else Unscaled(space)
