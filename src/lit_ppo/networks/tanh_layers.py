"""A shortcut through plain tanh layers on a CPU. It changes only the rounding, so a first reading can skip it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

SOME_ROWS, MANY_ROWS, FEW_INPUTS = 128, 1024, 16


def plain_weights(layers: nn.Sequential, x: Tensor) -> list[Tensor]:
    """Each layer's W and b if the shortcut pays and nothing could notice it, and otherwise none."""
    if torch.compiler.is_compiling() or x.dim() != 2 or x.shape[0] < SOME_ROWS or _is_watched(layers):
        return []
    if not x.is_cpu or x.dtype != torch.float32 or list(map(type, layers)) != [nn.Linear, nn.Tanh] * (len(layers) // 2):
        return []
    weights: list[Any] = [part for layer in list(layers)[::2] for part in (layer.weight, layer.bias)]
    return [] if any(part is None for part in weights) else weights


def _is_watched(layers: nn.Sequential) -> bool:
    """By autocast, a tracer, a transform or a hook, none of which would see what NumPy does."""
    return bool(
        torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or nn.modules.module._has_any_global_hook()
        or any(
            own._forward_hooks or own._forward_pre_hooks or own._backward_hooks or own._backward_pre_hooks
            for own in layers
        )
    )


def tanh_layers(x: Tensor, *weights: Any) -> Tensor:
    if has_torch_function((x,)):  # a tape then holds this as one call
        return handle_torch_function(tanh_layers, (x,), x, *weights)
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
            found += [gradient.sum(0), (x.T @ gradient).T if 1 < x.shape[1] < FEW_INPUTS else gradient.T @ x]
            gradient = _linear(gradient, weights[layer].T, None) if layer or ctx.needs_input_grad[0] else None
        return gradient, *reversed(found)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN is slower to start than MKL, which torch would take, but on AMD's CPUs it then runs twice as fast."""
    is_large = x.shape[0] >= MANY_ROWS and min(weight.shape) >= FEW_INPUTS
    if is_large and torch.backends.mkldnn.is_available() and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(
            x, weight, None if bias is None else bias.contiguous(), "none", [], ""
        )
    return functional.linear(x, weight, bias)
