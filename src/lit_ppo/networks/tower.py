"""The body of the actor or the critic: encoder, memory, hidden layers."""

import math

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_ppo.envs.spaces.layout import Layout, shape_of
from lit_ppo.networks.config import BODY_KEYS, NetworkConfig
from lit_ppo.networks.encoders import EncoderBySpace, OwnEncoder
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.layers import ACTIVATIONS, full_precision, trying
from lit_ppo.networks.memory import StatePacker
from lit_ppo.seams import Body, Memory
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import arguments_of
from lit_ppo.support.plugins import build_plugin
from lit_ppo.types import Tensors


class Tower(nn.Module):
    """Maps [N, ...] inputs to [N, size] features. With memory, N is L x M, time first, and `state` is [M, ...].

    `extra` is the space of the inputs beside the observation, which the user's own encoder is not given.
    """

    encoder: EncoderBySpace | OwnEncoder

    def __init__(self, space: Space | None, extra: Space | None, network: NetworkConfig, inputs: Inputs) -> None:
        super().__init__()
        if space is None:
            assert extra is not None
            self.encoder, extra = EncoderBySpace(extra, network), None
        elif network.encoder:
            self.encoder = OwnEncoder(space, network.encoder, inputs(_example(space)))
        else:
            self.encoder = EncoderBySpace(space, network)
        self.extra_encoder = None if extra is None else EncoderBySpace(extra, network)
        width = self.encoder.size + (0 if self.extra_encoder is None else self.extra_encoder.size)
        self.memory = None
        self.state_shape: tuple[int, ...] = (0,)
        if network.memory:
            sizes, layers = (width, network.memory_size), network.memory_layers
            self.memory = build_plugin("model.network.memory", network.memory, Memory, *sizes, memory_layers=layers)
            self.packer, width = StatePacker(self.memory.initial_state()), self.memory.size
            self.state_shape = self.packer.shape
        self.layers, self.size = _build_body(network, width)
        self.network = network

    def forward(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> Tensor:
        return self.layers(self.remember(inputs, first, state)[0])

    def remember(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Run only the encoder and the memory. Return their features and the next state."""
        x = self.encoder(inputs)
        if self.extra_encoder is not None:
            x = torch.cat([x, self.extra_encoder(inputs)], dim=1)
        if state is None or self.memory is None:
            return x, state
        # Where the actor's and the critic's states differ in shape, both are flat and padded to the larger.
        is_padded, size = state.shape[1:] != self.state_shape, math.prod(self.state_shape)
        own = state[:, :size].unflatten(1, self.state_shape) if is_padded else state
        first = first if first.dim() == 2 else first.unsqueeze(0)
        with full_precision(x.device):  # bfloat16's rounding would pile up from step to step
            x, own = self.memory(x.float().unflatten(0, first.shape), first, self.packer.unpack(own))
        own = self.packer.pack(own)
        return x.flatten(0, 1), pad(own.flatten(1), (0, state.shape[1] - size)) if is_padded else own

    def summary(self) -> str:
        stages = ["; ".join(own.summary() for own in (self.encoder, self.extra_encoder) if own is not None)]
        if self.memory is not None:
            widths = [self.memory.size] * self.network.memory_layers
            stages.append(f"{type(self.memory).__name__} {widths} {self.memory.extra_repr()}".strip())
        if self.body_ignores("hidden_sizes"):
            stages.append(f"{type(self.layers).__name__} with {self.size} outputs")
        elif self.network.hidden_sizes:
            stages.append(f"{type(self.layers).__name__} {self.network.hidden_sizes}")
        return " -> ".join(stages)

    def body_ignores(self, key: str) -> bool:
        """Return whether the body neither takes this one of `BODY_KEYS`, nor has the layer that it asks for anyway."""
        layer = {"activation": ACTIVATIONS[self.network.activation], "layer_norm": nn.LayerNorm}.get(key)
        has_layer = any(type(part) is layer for part in self.layers.modules())
        return self.network.body != "mlp" and not has_layer and key not in arguments_of(type(self.layers))


def joint_state_shape(towers: list[Tower]) -> tuple[int, ...] | None:
    """Return the shape of one stream's memory, which has a row for each tower."""
    if all(tower.memory is None for tower in towers):
        return None
    shapes = {tower.state_shape for tower in towers}
    return (len(towers), *shapes.pop()) if len(shapes) == 1 else (len(towers), max(map(math.prod, shapes)))


def _build_body(network: NetworkConfig, inputs: int) -> tuple[Body, int]:
    """Return the body, and the number of features that it gives."""
    key, settings = "model.network.body", {name: getattr(network, name) for name in BODY_KEYS}
    body = build_plugin(key, network.body, Body, inputs, **settings)
    with trying(key, body):
        shape = list(body(torch.zeros(2, inputs)).shape)
    if shape[:-1] != [2]:
        raise BadInput(f"{key} must map [2, {inputs}] inputs to [2, features], not to {shape}.")
    return body, shape[1]


def _example(space: Space) -> Tensors:
    """Make two valid observations without drawing from any generator."""
    leaves = Layout(space, "obs").leaves.items()
    return {name: torch.zeros(2, *shape_of(leaf)) + torch.tensor(getattr(leaf, "start", 0)) for name, leaf in leaves}
