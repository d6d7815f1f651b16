"""The limit that arithmetic sets on a workload's speed: what its networks must compute, and how fast a core can."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple


class Product(NamedTuple):
    """A layer's matrix product or convolution, for one env step."""

    multiply_adds: int
    reads_observation: bool = False  # then its input needs no gradient


def dense(*sizes: int) -> list[Product]:
    return [Product(inputs * outputs) for inputs, outputs in pairwise(sizes)]


def mlp(inputs: int, width: int, *sizes: int) -> list[Product]:
    return [Product(inputs * width, reads_observation=True), *dense(width, *sizes)]


def lstm(inputs: int, width: int, *sizes: int) -> list[Product]:
    gates = 4 * width
    return [Product(inputs * gates, reads_observation=True), Product(width * gates), *dense(width, *sizes)]


def nature_cnn(outputs: int) -> list[Product]:
    """On four frames of 84 x 84. A convolution counts its output's pixels and channels, times a kernel's weights."""
    return [
        Product(20 * 20 * 32 * (4 * 8 * 8), reads_observation=True),
        Product(9 * 9 * 64 * (32 * 4 * 4)),
        Product(7 * 7 * 64 * (64 * 3 * 3)),
        *dense(7 * 7 * 64, 512, outputs),
    ]


def flops_per_step(networks: list[Product], passes: int) -> int:
    """The floating-point operations that PPO needs for one env step, whichever library runs it.

    The networks run once for the action and the value, and then forwards and backwards in each pass.
    """
    forward = sum(product.multiply_adds for product in networks)
    weight_gradients = forward
    input_gradients = sum(product.multiply_adds for product in networks if not product.reads_observation)
    return 2 * (forward + passes * (forward + weight_gradients + input_gradients))


def kernels(device: str) -> dict[str, tuple[Callable[[], object], int]]:
    """Return large float32 products by name, each with its floating-point operations."""
    import numpy as np
    import torch

    size = 1024 if device == "cpu" else 8192
    left, right = torch.rand(2, size, size, device=device)
    product = torch.empty_like(left)
    if device != "cpu":
        return {"torch's matmul": (lambda: torch.mm(left, right, out=product)[0, 0].item(), 2 * size**3)}
    images = torch.rand(8, 128, 34, 34).to(memory_format=torch.channels_last)
    filters = torch.rand(128, 128, 3, 3).to(memory_format=torch.channels_last)
    return {
        "torch's matmul": (lambda: torch.mm(left, right, out=product), 2 * size**3),
        "NumPy's matmul": (lambda: np.matmul(left.numpy(), right.numpy(), out=product.numpy()), 2 * size**3),
        "oneDNN's convolution": (lambda: torch.conv2d(images, filters), 2 * 8 * 32 * 32 * filters.numel()),
    }


def best_rate(kernel: Callable[[], object], flops: int) -> float:
    """Return the floating-point operations a second in the fastest of a few calls."""
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        kernel()
        seconds.append(time.perf_counter() - started)
    return flops / min(seconds)
