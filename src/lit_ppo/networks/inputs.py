"""The network's first stage, which has no weights: raw observations become floats of a moderate size."""

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import Layout, shape_of
from lit_ppo.envs.spaces.padded_spaces import ITEMS, LINK, PRESENT, item_space
from lit_ppo.networks.config import ImageLayout
from lit_ppo.networks.normalizers import CLIP, Normalizer
from lit_ppo.networks.pictures import Picture, Stretched
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import RunningMoments
from lit_ppo.types import Tensors

UNBOUNDED = 1e9  # many envs write their dtype's largest value for "no bound"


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
        samples = x.movedim(self.pooled, tuple(range(len(self.pooled))))
        self.normalizer.statistics.observe(samples.reshape(-1, *self.normalizer.mean.shape))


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
        leaves = leaves | {name: _one_item(name, leaves[name]) for name in self._padded}
        self.entries = {name: _input_for(name, leaf, layout, normalize) for name, leaf in leaves.items()}
        self.parts = nn.ModuleList(self.entries.values())  # a ModuleDict would refuse names such as "keys" or "a.b"
        self._standardized = {name: part for name, part in self.entries.items() if isinstance(part, Standardized)}
        self._images = {name: part for name, part in self.entries.items() if isinstance(part, Stretched)}

    def forward(self, obs: Tensors) -> Tensors:
        scaled = {name: part(obs[name]) for name, part in self.entries.items() if name in obs}
        return scaled | {name: scaled[name].reshape(-1, *shape) for name, shape in self._padded.items() if name in obs}

    def observe(self, obs: Tensors, active: Tensor) -> None:
        """Add the active steps of all ranks to the statistics."""
        for name, part in self._standardized.items():
            part.observe(obs[name][self._is_real(name, obs, active)])
        for name, image in self._images.items():
            image.observe(obs[name], self._is_real(name, obs, active))

    def refresh(self) -> None:
        for part in self._standardized.values():
            part.normalizer.refresh()
        for image in self._images.values():
            image.refresh()

    def get_extra_state(self) -> Tensor:
        return torch.tensor([image.ranges() for image in self._images.values()], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        """Give each image its ranges. Without any, they all go by their bounds."""
        for index, image in enumerate(self._images.values()):
            image.load_ranges(state[index].tolist() if len(state) else None)

    def _is_real(self, name: str, obs: Tensors, active: Tensor) -> Tensor:
        """Return which steps of an entry count, or which of their items if it is padded."""
        keys = name.split("/")
        for depth in (depth for depth, key in enumerate(keys) if key == ITEMS):
            active = active[..., None] & (obs["/".join([*keys[:depth], PRESENT])] > 0)
        return active


def example_observations(leaves: dict[str, Space]) -> Tensors:
    """Make two valid observations without drawing from any generator."""
    examples = {}
    for name, leaf in leaves.items():
        dtype = Layout(leaf, "obs").dtypes["obs"]
        examples[name] = torch.as_tensor(np.full((2, *shape_of(leaf)), getattr(leaf, "start", 0), dtype))
    return examples


def _rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.dim() == len(shape) + 1 else x.reshape(-1, *shape)


def _one_item(name: str, leaf: Space) -> Space:
    for _ in range(name.split("/").count(ITEMS)):
        leaf = item_space(leaf)
    return leaf


def _input_for(name: str, space: Space, layout: ImageLayout, normalize: bool) -> nn.Module:
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary) or name.endswith(LINK):
        return Unscaled(space, is_index=name.endswith(LINK) or not isinstance(space, MultiBinary))
    if not isinstance(space, Box):
        raise BadInput(f"data.env: the observation {name!r} is a {type(space).__name__}, which is not supported.")
    picture = Picture.of(space, layout)
    if picture and picture.is_image and np.abs(np.array([space.low, space.high], float)).max() < UNBOUNDED:
        return Stretched(space)
    return Standardized(space, picture) if normalize else Unscaled(space)
