"""Residual blocks as the body, after SimBa (Lee et al. 2025)."""

from collections.abc import Sequence

from torch import Tensor, nn

from lit_ppo import Body
from lit_ppo.toolkit import check_weights, count, orthogonal


class Residual(Body):
    """Projects its input, repeats x + W2 relu(W1 norm(x)), and ends with a norm.

    Args:
        hidden_sizes: The width of each block. Where it changes, there is another projection.
        expansion: How many times wider a block is inside.
    """

    def __init__(self, inputs: int, hidden_sizes: Sequence[int], expansion: int = 4) -> None:
        super().__init__()
        count("model.network.body: the number of model.network.hidden_sizes", len(hidden_sizes))
        expansion = count("model.network.body: expansion", expansion)
        check_weights(sum(2 * expansion * size**2 for size in hidden_sizes), "model.network.hidden_sizes")
        self.layers, width = nn.Sequential(), inputs
        for size in hidden_sizes:
            if size != width or not self.layers:
                self.layers.append(orthogonal(nn.Linear(width, size), gain=1.0))
            self.layers.append(Block(size, expansion * size))
            width = size
        self.layers.append(nn.LayerNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class Block(nn.Sequential):
    def __init__(self, width: int, inner: int) -> None:
        widen, narrow = orthogonal(nn.Linear(width, inner)), orthogonal(nn.Linear(inner, width), gain=1.0)
        super().__init__(nn.LayerNorm(width), widen, nn.ReLU(), narrow)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)
