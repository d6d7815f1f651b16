"""Running statistics that are part of the policy, and so are saved and deployed with its weights."""

import torch
from torch import Tensor, nn

from lit_ppo.support.moments import Moments

CLIP = 10.0  # normalised observations and rewards stay within this of 0


class Normalizer(nn.Module):
    """Computes (x - mean) / std. It is the identity until the first `refresh`.

    `observe` only gathers statistics. They take effect at `refresh`, so that they can stay frozen between acting and
    updating.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...] = (), min_var: float = 1e-8, decay: float = 1.0) -> None:
        super().__init__()
        self.min_var = min_var
        self.decay = decay
        self.moments = Moments.empty(shape)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def inverse(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def observe(self, new: Moments) -> None:
        self.moments = self.moments.merge(new, self.decay)

    def refresh(self) -> None:
        if self.moments.count.any():
            self.mean.copy_(self.moments.mean.float())
            self.std.copy_(self.moments.var.clamp(min=self.min_var).sqrt().float())

    def get_extra_state(self) -> Tensor:
        return self.moments.table

    def set_extra_state(self, state: Tensor) -> None:
        self.moments = Moments(state.cpu().clone())
