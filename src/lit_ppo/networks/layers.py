"""Building blocks with PPO's orthogonal initialisation."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> None:
        super().__init__(inputs, outputs)
        nn.init.orthogonal_(self.weight, gain)
        nn.init.zeros_(self.bias)


class OutputLayer(Linear):
    """Stays in float32 under mixed precision: bfloat16's three digits are too few for ratios and returns."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return functional.linear(x, self.weight, self.bias)
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(x.float(), self.weight, self.bias)


def mlp(sizes: Sequence[int], activation: str) -> nn.Sequential:
    layers = ((Linear(inputs, outputs), ACTIVATIONS[activation]()) for inputs, outputs in pairwise(sizes))
    return nn.Sequential(*(layer for pair in layers for layer in pair))
