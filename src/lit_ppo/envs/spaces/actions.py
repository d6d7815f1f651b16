"""Turning a head's sample into an action of the env's space."""

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

WIDE = 20  # bounds are "wide" if high - low exceeds this times max(1, the smallest |action|)


class ActionScaler(nn.Module):
    """Maps a sample to an action of the env's space.

    For a Box, it rescales [-1, 1] to the bounds if both are finite, rounds if the dtype is an integer, and clips. For a
    discrete space, it adds the space's `start`.

    Attributes:
        is_wide: For each element of a Box, whether its bounds are missing, or so wide that they may mean "no bound".
        is_settled: Whether the scale was given, or comes with trained weights. Otherwise wide bounds are a guess.
    """

    start: Tensor
    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor
    is_wide: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.shape = space.shape or ()
        self.is_box = isinstance(space, Box)
        buffers = {"start": torch.tensor(np.array(getattr(space, "start", 0), int))}
        self.has_start = bool(buffers["start"].any())
        if isinstance(space, Box):
            self.rounds = space.low.dtype.kind != "f"
            low, high = (torch.tensor(bound.astype(float)) for bound in (space.low, space.high))
            # Many envs write the largest number of their dtype for "no bound".
            largest = float(np.iinfo(np.int32).max if self.rounds else np.finfo(np.float32).max)
            bounded = (low > -largest) & (high < largest)
            buffers = {
                "is_wide": ~bounded | (high - low > WIDE * torch.maximum(low, -high).clamp(min=1)),
                "center": torch.where(bounded, (low + high) / 2, 0.0).float(),
                "radius": torch.where(bounded, (high - low + self.rounds) / 2, 1.0).float(),
                # Round inwards, or float32(0.1) would lie outside a float64 bound of 0.1.
                "low": torch.where(low.float() < low, low.float().nextafter(high.float()), low.float()),
                "high": torch.where(high.float() > high, high.float().nextafter(low.float()), high.float()),
            }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.is_settled = False
        self.register_load_state_dict_post_hook(_settle)

    def set_scale(self, scale: float) -> None:
        """Where the bounds are wide or missing, map [-1, 1] to [-scale, scale], moved or shrunk to fit inside them."""
        self.is_settled = True
        radius = ((self.high - self.low + self.rounds) / 2).clamp(max=scale)
        margin = radius - self.rounds / 2
        center = torch.zeros_like(radius).clamp(self.low + margin, self.high - margin)
        self.center = center.where(self.is_wide, self.center)
        self.radius = radius.where(self.is_wide, self.radius)

    def to_env(self, sample: Tensor) -> Tensor:
        """Map [N, ...] samples, flat or in the space's shape, to [N, *shape] actions."""
        if sample.shape[1:] != self.shape:
            sample = sample.reshape(-1, *self.shape)
        if not self.is_box:
            return sample + self.start if self.has_start else sample
        action = torch.addcmul(self.center, self.radius, sample)
        if action.requires_grad:  # pass the gradient straight through the clipping
            return self.to_env(sample.detach()) + (action - action.detach())
        return (action.round_() if self.rounds else action).clamp_(self.low, self.high)

    def from_env(self, action: Tensor) -> Tensor:
        """Map [L, M, *shape] actions to their samples, which are flat."""
        if self.is_box:
            return ((action - self.center) / self.radius).where(self.radius > 0, 0.0).reshape(*action.shape[:2], -1)
        choices = action.long() - self.start
        return choices.flatten(2) if choices.dim() > 3 else choices


def _settle(scaler: ActionScaler, _: object) -> None:
    scaler.is_settled = True
