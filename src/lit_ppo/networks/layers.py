"""Building blocks. Weights get PPO's orthogonal initialisation."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MANY_ROWS, FEW_INPUTS = 1024, 16
LARGE, LARGE_WITH_GRADIENTS = 2**14, 2**16  # numbers


class Tanh(nn.Tanh):
    """On a CPU, torch's tanh can take three times as long as its sigmoid, and longer than the layer before it."""

    def forward(self, x: Tensor) -> Tensor:
        is_small = x.numel() < (LARGE_WITH_GRADIENTS if x.requires_grad else LARGE)
        if is_small or not x.is_cpu or x.dtype != torch.float32 or torch.compiler.is_compiling():
            return x.tanh()
        return _TanhBySigmoid.apply(x)


class _TanhBySigmoid(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2x) - 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = (x + x).sigmoid_()
        ctx.save_for_backward(torch.add(-1, y, alpha=2, out=y))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


ACTIVATIONS = {"tanh": Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> None:
        super().__init__(inputs, outputs)
        orthogonal(self, gain)

    def forward(self, x: Tensor) -> Tensor:
        if self.in_features < FEW_INPUTS and x.numel() >= MANY_ROWS * self.in_features and torch.is_grad_enabled():
            # The same numbers in another order, for which the weight's gradient takes a fifth as long.
            return functional.linear(x, self.weight.T.contiguous().T, self.bias)
        return functional.linear(x, self.weight, self.bias)


class OutputLayer(Linear):
    """Stays in float32 under mixed precision: bfloat16's three digits are too few for ratios and returns."""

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


def mlp(sizes: Sequence[int], activation: str, layer_norm: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        layers.append(Linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[activation]())
    return layers
