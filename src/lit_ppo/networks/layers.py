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

# On AMD's processors, torch's matrix products (MKL) do not use AVX-512, and its convolutions (oneDNN) do.
PROCESSOR = torch.cpu.get_capabilities()
HAS_FASTER_CONVOLUTIONS = "AMD" in PROCESSOR.get("cpu_name", "") and PROCESSOR.get("avx512_f", False)
LARGE_PRODUCT, MANY_ROWS = 6_000_000, 256  # multiplications and rows, below which the convolution's set-up costs more
IMAGES = 16  # with fewer, torch would make it a matrix product again
SMALL_PRODUCT = 2**16  # multiplications, up to which calling a matrix product costs more than they do


class Linear(nn.Linear):
    """A linear layer that takes the quickest of several equal forms on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            if torch.compiler.is_exporting():
                return super().forward(x)
            if self._suits_a_sum(x):
                return (x[..., None, :] * self.weight).sum(-1) + self.bias
        if HAS_FASTER_CONVOLUTIONS and self._suits_a_convolution(x):
            images = x.reshape(IMAGES, -1, 1, self.in_features).permute(0, 3, 1, 2)
            outputs = functional.conv2d(images, self.weight[:, None, None].permute(0, 3, 1, 2), self.bias)
            return outputs.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)
        if torch.compiler.is_compiling() and self._suits_a_transpose(x):
            return functional.linear(x, self.weight.t().contiguous().t(), self.bias)
        return functional.linear(x, self.weight, self.bias)

    def _suits_a_sum(self, x: Tensor) -> bool:
        """The compiler joins a sum with its neighbours into one kernel. Its gradient is slower, though."""
        is_plain = x.is_cpu and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        return is_plain and x.numel() * self.out_features <= SMALL_PRODUCT

    def _suits_a_transpose(self, x: Tensor) -> bool:
        """The weight's gradient takes the weight's layout, and MKL is up to six times as slow on short rows."""
        return x.is_cpu and torch.is_grad_enabled() and self.in_features < self.out_features

    def _suits_a_convolution(self, x: Tensor) -> bool:
        if x.numel() * self.out_features < LARGE_PRODUCT:
            return False
        rows = x.numel() // self.in_features
        return x.is_cpu and rows >= MANY_ROWS and rows % IMAGES == 0


class ELU(nn.ELU):
    def forward(self, x: Tensor) -> Tensor:
        """Work in place on a copy, for then the gradient needs only the output: half the memory, and no `exp`."""
        return functional.elu_(x.clone(), self.alpha)


ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": ELU, "gelu": nn.GELU, "silu": nn.SiLU}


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
            self.append(orthogonal(Linear(before, after)))
            if layer_norm:
                self.append(nn.LayerNorm(after))
            self.append(ACTIVATIONS[activation]())

    def __getitem__(self, index: int | slice) -> nn.Module:
        """torch would make a slice by calling this class with the layers."""
        return nn.Sequential(*self)[index]


def mlp(sizes: Sequence[int], activation: str, layer_norm: bool) -> nn.Sequential:
    """The same layers for use inside another part, where they are not a plug-in of their own."""
    return nn.Sequential(*MLP(sizes[0], sizes[1:], activation, layer_norm))


class OutputLayer(Linear):
    """A linear layer that stays in float32 under mixed precision: bfloat16 is too coarse for ratios and returns."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__(inputs, outputs)
        orthogonal(self, gain)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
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
        is_of_a_file = isinstance(error, FileNotFoundError) and key.endswith("encoder")
        advice = " Read its weights in a method load_pretrained, which a checkpoint does without." * is_of_a_file
        raise BadInput(f"{key} cannot be built and run on an example ({one_line(error)}).{advice}") from error


def count_outputs(key: str, part: nn.Module, example: Tensor | Tensors) -> int:
    """Return the number of features that the part gives for each of an example's two steps. It is left unchanged."""
    with trying(key), torch.no_grad(), evaluating(part):
        output = part(example)
    if not isinstance(output, Tensor) or output.shape[:-1] != (2,):
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise BadInput(f"{key} must give [2, size] for two steps, but gave {got}.")
    return output.shape[1]
