"""The hidden and output layers, the precision and mode that layers run in, and trying a user's own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from lit_ppo.networks.config import check_weights
from lit_ppo.seams import Body
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.types import Tensors

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class MLP(nn.Sequential, Body):
    """The default body: for each of the sizes, a linear layer, perhaps a LayerNorm, and the activation."""

    def __init__(self, inputs: int, hidden_sizes: Sequence[int], activation: str, layer_norm: bool) -> None:
        super().__init__()
        shapes = list(pairwise([inputs, *hidden_sizes]))
        check_weights(sum(map(math.prod, shapes)), "model.network.hidden_sizes")
        for before, after in shapes:
            self.append(orthogonal(nn.Linear(before, after)))
            if layer_norm:
                self.append(nn.LayerNorm(after))
            self.append(ACTIVATIONS[activation]())

    def __getitem__(self, index: int | slice) -> nn.Module:
        """torch would make a slice by calling this class with the layers."""
        return nn.Sequential(*self)[index]


def mlp(sizes: Sequence[int], activation: str, layer_norm: bool) -> nn.Sequential:
    """The same layers for use inside another part, where they are not a plug-in of their own."""
    return nn.Sequential(*MLP(sizes[0], sizes[1:], activation, layer_norm))


class OutputLayer(nn.Linear):
    """A linear layer that stays in float32 under mixed precision: bfloat16 is too coarse for ratios and returns."""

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
    """Put the module in evaluation mode for the block, and then restore each part's own mode."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes:
            part.training = mode


@contextmanager
def trying(key: str) -> Iterator[None]:
    """Build or run a part of the user's on an example. Blame the key that chose it for whatever goes wrong."""
    try:
        yield
    except Exception as error:
        raise BadInput(f"{key} cannot be built and run on an example ({one_line(error)}).") from error


def count_outputs(key: str, part: nn.Module, example: Tensor | Tensors) -> int:
    """Return the number of features that the part gives for each of an example's two steps. It is left unchanged."""
    with trying(key), torch.no_grad(), evaluating(part):
        output = part(example)
    if not isinstance(output, Tensor) or output.shape[:-1] != (2,):
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise BadInput(f"{key} must give [2, size] for two steps, but gave {got}.")
    return output.shape[1]
