"""PPO's orthogonal initialisation, and the precision and mode that layers run in."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class OutputLayer(nn.Linear):
    """Stays in float32 under mixed precision: bfloat16's three digits are too few for ratios and returns."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__(inputs, outputs)
        orthogonal(self, gain)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return functional.linear(x, self.weight, self.bias)
        with full_precision(x.device):
            return functional.linear(x.float(), self.weight, self.bias)


def full_precision(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, for a user's encoder that has dropout or batch statistics. A part that was frozen stays so."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            vars(part)["training"] = mode
