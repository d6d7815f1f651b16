"""The hidden layers."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from lit_ppo.networks.layers import orthogonal
from lit_ppo.networks.tanh_layers import plain_weights, tanh_layers

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}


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
        weights = plain_weights(self, x)
        return tanh_layers(x, *weights) if weights else super().forward(x)
