"""The hidden layers, and a shortcut through the usual ones that changes nothing but the rounding."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from lit_ppo.networks.layers import orthogonal

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}
SOME_ROWS, MANY_ROWS, FEW_INPUTS = 128, 1024, 16


class MLP(nn.Sequential):
    @classmethod
    def of(cls, sizes: Sequence[int], activation: str, layer_norm: bool) -> "MLP":
        layers = cls()
        for inputs, outputs in pairwise(sizes):
            layers.append(orthogonal(nn.Linear(inputs, outputs)))
            if layer_norm:
                layers.append(nn.LayerNorm(outputs))
            layers.append(ACTIVATIONS[activation]())
        return layers

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not self._has_shortcut(x):
            return super().forward(x)
        return _tanh_layers(x, *(part for layer in list(self)[::2] for part in (layer.weight, layer.bias)))

    def _has_shortcut(self, x: Tensor) -> bool:
        if x.dim() != 2 or x.shape[0] < SOME_ROWS or not x.is_cpu or x.dtype != torch.float32:
            return False
        if torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
            return False
        has_hooks = any(own._forward_hooks or own._forward_pre_hooks or own._backward_hooks for own in self)
        return not has_hooks and list(map(type, self)) == [nn.Linear, nn.Tanh] * max(len(self) // 2, 1)


def _tanh_layers(x: Tensor, *weights: Any) -> Tensor:
    if has_torch_function((x,)):  # a tape then holds this as one call
        return handle_torch_function(_tanh_layers, (x,), x, *weights)
    return _TanhLayers.apply(x, *weights)[-1]


class _TanhLayers(torch.autograd.Function):
    """y = tanh(x W' + b) for each W and b in turn. On a CPU, torch's tanh can take ten times as long as NumPy's.

    Every layer's y is an output, so that the backward pass can itself be differentiated.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        seen = [x]
        for weight, bias in zip(weights[::2], weights[1::2], strict=True):
            seen.append(_linear(seen[-1], weight, bias))
            np.tanh(y := seen[-1].numpy(), out=y)
        ctx.save_for_backward(*weights[::2], *seen)
        ctx.set_materialize_grads(False)
        return tuple(seen[1:])

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        saved, found, gradient = ctx.saved_tensors, [], None
        weights, seen = saved[: len(given)], saved[len(given) :]
        for layer in reversed(range(len(given))):
            x, y = seen[layer : layer + 2]
            if given[layer] is not None:
                gradient = given[layer] if gradient is None else gradient + given[layer]
            gradient = torch.ops.aten.tanh_backward(torch.zeros_like(y) if gradient is None else gradient, y)
            # For a thin x, the transposed product takes a fifth as long.
            found += [gradient.sum(0), (x.T @ gradient).T if x.shape[1] < FEW_INPUTS else gradient.T @ x]
            gradient = _linear(gradient, weights[layer].T, None) if layer or ctx.needs_input_grad[0] else None
        return gradient, *reversed(found)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN is slower to start than MKL, which torch would take, but on AMD's CPUs it then runs twice as fast."""
    is_large = x.shape[0] >= MANY_ROWS and min(weight.shape) >= FEW_INPUTS
    if is_large and torch.backends.mkldnn.is_available() and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)
