"""The body of the actor or the critic: encoder, memory, hidden layers."""

from itertools import pairwise

import torch
from gymnasium import Space
from torch import Tensor, nn

from lit_ppo.batch import Tensors
from lit_ppo.networks.config import NetworkConfig, check_weights
from lit_ppo.networks.encoders import EncoderBySpace, OwnEncoder
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.memory import Memory
from lit_ppo.networks.mlp import MLP
from lit_ppo.spaces import Layout, shape_of


class Tower(nn.Module):
    """From [N, ...] inputs to [N, size] features. With memory, N is L x M, time first, and `state` is [M, ...].

    `further` has the entries beside the observation, which the user's own encoder is not given.
    """

    encoder: EncoderBySpace | OwnEncoder

    def __init__(self, space: Space | None, further: Space | None, network: NetworkConfig, inputs: Inputs) -> None:
        super().__init__()
        if space is None:
            assert further is not None
            self.encoder, further = EncoderBySpace(further, network.image_layout), None
        elif network.encoder:
            self.encoder = OwnEncoder(space, network.encoder, inputs(_example(space)))
        else:
            self.encoder = EncoderBySpace(space, network.image_layout)
        self.further = None if further is None else EncoderBySpace(further, network.image_layout)
        encoded = self.encoder.size + (0 if self.further is None else self.further.size)
        sizes = [network.memory_size if network.memory else encoded, *network.hidden_sizes]
        check_weights(sum(a * b for a, b in pairwise(sizes)), "model.network.hidden_sizes")
        self.memory = None
        if network.memory:
            self.memory = Memory(network.memory, encoded, network.memory_size, network.memory_layers)
        self.layers = MLP.of(sizes, network.activation, network.layer_norm)
        self.size = sizes[-1]

    def forward(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        features, state = self.remember(inputs, first, state)
        return self.layers(features), state

    def remember(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Only as far as is needed for the next state."""
        features = self.encoder(inputs)
        if self.further is not None:
            features = torch.cat([features, self.further(inputs)], dim=1)
        return (features, None) if self.memory is None else self.memory(features, first, state)

    def summary(self) -> str:
        return "; ".join(encoder.summary() for encoder in (self.encoder, self.further) if encoder is not None)


def _example(space: Space) -> Tensors:
    """Two valid observations, made without drawing from any generator."""
    leaves = Layout(space, "obs").leaves.items()
    return {name: torch.zeros(2, *shape_of(leaf)) + torch.tensor(getattr(leaf, "start", 0)) for name, leaf in leaves}
