"""The body of the actor or the critic: encoder, memory, hidden layers."""

from itertools import pairwise

import torch
from gymnasium import Space
from torch import Tensor, nn

from lit_ppo.batch import Tensors
from lit_ppo.networks.config import NetworkConfig, check_weights
from lit_ppo.networks.encoders import EncoderBySpace, OwnEncoder
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.layers import mlp
from lit_ppo.networks.memory import Memory
from lit_ppo.spaces import Layout, shape_of


class Tower(nn.Module):
    """From [N, ...] inputs to [N, size] features. With memory, N is L x M, time first, and `state` is [M, ...]."""

    encoder: EncoderBySpace | OwnEncoder

    def __init__(self, space: Space, network: NetworkConfig, inputs: Inputs) -> None:
        super().__init__()
        if network.encoder:
            self.encoder = OwnEncoder(space, network.encoder, inputs(_example(space)))
        else:
            self.encoder = EncoderBySpace(space, network.image_layout)
        sizes = [network.memory_size if network.memory else self.encoder.size, *network.hidden_sizes]
        check_weights(sum(a * b for a, b in pairwise(sizes)), "model.network.hidden_sizes")
        self.memory = None
        if network.memory:
            self.memory = Memory(network.memory, self.encoder.size, network.memory_size, network.memory_layers)
        self.layers = mlp(sizes, network.activation, network.layer_norm)
        self.size = sizes[-1]

    def forward(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        features, state = self.remember(inputs, first, state)
        return self.layers(features), state

    def remember(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Only as far as is needed for the next state."""
        features = self.encoder(inputs)
        return (features, None) if self.memory is None else self.memory(features, first, state)


def _example(space: Space) -> Tensors:
    """Two valid observations, made without drawing from any generator."""
    leaves = Layout(space, "obs").leaves.items()
    return {name: torch.zeros(2, *shape_of(leaf)) + torch.tensor(getattr(leaf, "start", 0)) for name, leaf in leaves}
