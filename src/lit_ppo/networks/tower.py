"""The actor's or the critic's network up to its heads: encoder, memory, body."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.networks.config import BODY_KEYS, NetworkConfig
from lit_ppo.networks.encoders import EncoderBySpace, OwnEncoder
from lit_ppo.networks.inputs import Inputs, example_observations
from lit_ppo.networks.layers import ACTIVATIONS, count_outputs, full_precision
from lit_ppo.networks.memory import StatePacker
from lit_ppo.seams import Body, Memory
from lit_ppo.support.imports import arguments_of
from lit_ppo.support.plugins import build_plugin
from lit_ppo.types import Tensors


class Tower(nn.Module):
    """Maps [N, ...] inputs to [N, size] features. With memory, N is L x M, time first, and `state` is [M, ...].

    Args:
        space: The observation's space. A central critic has none.
        extra: The space of the inputs beside the observation, which the user's own encoder is not given.
    """

    def __init__(self, space: Space | None, extra: Space | None, network: NetworkConfig, inputs: Inputs) -> None:
        super().__init__()
        self.network = network
        spaces = [part for part in (space, extra) if part is not None]
        self.entries = {name: leaf for part in spaces for name, leaf in Layout(part, "obs").leaves.items()}

        self.encoder: EncoderBySpace | OwnEncoder
        if network.encoder and space is not None:
            example = inputs(example_observations(Layout(space, "obs").leaves))
            self.encoder = OwnEncoder(space, network.encoder, example)
        else:
            self.encoder = EncoderBySpace(spaces[0], network)
        self.extra_encoder = EncoderBySpace(spaces[1], network) if len(spaces) > 1 else None
        width = sum(encoder.size for encoder in self.encoders)

        self.memory = None
        self.state_shape: tuple[int, ...] = (0,)
        if network.memory:
            sizes = (width, network.memory_size)
            key = "model.network.memory"
            self.memory = build_plugin(key, network.memory, Memory, *sizes, memory_layers=network.memory_layers)
            self.packer = StatePacker(self.memory.initial_state())
            self.state_shape = self.packer.shape
            width = self.memory.size

        settings = {key: getattr(network, key) for key in BODY_KEYS}
        self.layers = build_plugin("model.network.body", network.body, Body, width, **settings)
        self.size = count_outputs("model.network.body", self.layers, torch.zeros(2, width))

    @property
    def encoders(self) -> list[EncoderBySpace | OwnEncoder]:
        return [encoder for encoder in (self.encoder, self.extra_encoder) if encoder is not None]

    def forward(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> Tensor:
        encoded, _ = self.remember(inputs, first, state)
        return self.layers(encoded)

    def remember(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Run only the encoder and the memory. Return their features and the next state."""
        x = self.encoder(inputs)
        if self.extra_encoder is not None:
            x = torch.cat([x, self.extra_encoder(inputs)], dim=1)
        if state is None or self.memory is None:
            return x, state

        first = first if first.dim() == 2 else first.unsqueeze(0)
        chunk = x.float().unflatten(0, first.shape)
        is_padded = state.shape[1:] != self.state_shape  # see `MemoryLayout`
        size = math.prod(self.state_shape)
        before = state[:, :size].unflatten(1, self.state_shape) if is_padded else state
        with full_precision(x.device):  # bfloat16's rounding would pile up from step to step
            chunk, after = self.memory(chunk, first, self.packer.unpack(before))
        after = self.packer.pack(after)
        return chunk.flatten(0, 1), pad(after.flatten(1), (0, state.shape[1] - size)) if is_padded else after

    def summary(self) -> str:
        stages = ["; ".join(encoder.summary() for encoder in self.encoders)]
        if self.memory is not None:
            widths = [self.memory.size] * self.network.memory_layers
            stages.append(f"{type(self.memory).__name__} {widths} {self.memory.extra_repr()}".strip())
        if sizes := [self.size] if self.body_ignores("hidden_sizes") else self.network.hidden_sizes:
            stages.append(f"{type(self.layers).__name__} {sizes}")
        return " -> ".join(stages)

    def body_ignores(self, key: str) -> bool:
        """Return whether the body neither takes this one of `BODY_KEYS`, nor has the layer that it asks for anyway."""
        layer = {"activation": ACTIVATIONS[self.network.activation], "layer_norm": nn.LayerNorm}.get(key)
        has_layer = any(type(part) is layer for part in self.layers.modules())
        return isinstance(self.layers, Body) and not has_layer and key not in arguments_of(type(self.layers))


class MemoryLayout(NamedTuple):
    """How the states of several towers go in one tensor, a row for each. Unlike states are flat, and padded alike."""

    row: tuple[int, ...] | None  # None if no tower has a memory
    is_large: bool

    @classmethod
    def of(cls, towers: Sequence[Tower]) -> "MemoryLayout":
        memories = [tower.memory for tower in towers if tower.memory is not None]
        shapes = {tower.state_shape for tower in towers}
        row = shapes.pop() if len(shapes) == 1 else (max(map(math.prod, shapes)),)
        return cls(row if memories else None, any(memory.is_large for memory in memories))

    def shape(self, *rows: int) -> tuple[int, ...] | None:
        return None if self.row is None else (*rows, *self.row)
