"""Encoders, which map the entries that `Inputs` gives to one vector for each step, [N, size]."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import WORDS, choices_of, shape_of
from lit_ppo.envs.spaces.padded_spaces import EDGES, ITEMS, LINK, NODES, OPTIONS, PRESENT, item_space, padding_kind
from lit_ppo.networks.config import ImageLayout, NetworkConfig
from lit_ppo.networks.layers import count_outputs, mlp, trying
from lit_ppo.networks.pictures import CNN, Picture
from lit_ppo.networks.sets import POOLED_WIDTH, POSITION_WIDTH, WIDTH, MessagePassing, SelfAttention, pool, positions
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import Choice, class_and_arguments
from lit_ppo.support.plugins import with_class_path
from lit_ppo.types import Tensors


class Flat(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.size = math.prod(shape_of(space))

    def forward(self, x: Tensor) -> Tensor:
        return x if x.dim() == 2 else x.reshape(-1, self.size)

    def summary(self) -> str:
        return f"{self.size} number{'s' * (self.size > 1)}"


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        choices = choices_of(space)
        self.size = sum(choices)
        offsets = torch.tensor([0, *accumulate(choices[:-1])]) - torch.tensor(space.start.astype(int)).flatten()
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        index = x.reshape(-1, len(self.offsets)) + self.offsets
        return torch.zeros(x.shape[0], self.size, device=x.device).scatter_(1, index, 1.0)

    def summary(self) -> str:
        return f"one-hot of {self.size}"


class Words(nn.Linear):
    """Sums a learned vector for each hashed word, so that a text's many slots do not outweigh the other entries."""

    def __init__(self, space: Space) -> None:
        super().__init__(slots := shape_of(space)[0], slots // 8, bias=False)
        self.size = self.out_features
        nn.init.orthogonal_(self.weight, gain=0.5)  # small, or each goal would start as a task of its own

    def summary(self) -> str:
        return f"text, as {self.size} numbers"


class EncoderBySpace(nn.Module):
    """Encodes each entry by its kind of space, and concatenates the results.

    The items of a set or a graph also get the features of the fixed-size entries, as context.
    """

    def __init__(self, space: Space, network: NetworkConfig, path: str = "") -> None:
        super().__init__()
        found = dict(_entries(space, path))
        fixed = {name: entry for name, entry in found.items() if not padding_kind(entry)}
        self.entries = {name: _encoder_for(name, entry, network.image_layout) for name, entry in fixed.items()}
        width = sum(part.size for part in self.entries.values())
        self.padded: dict[str, PaddedEncoder] = {}
        for name, entry in found.items():
            if kind := padding_kind(entry):
                prefix = "" if entry is space and not path else f"{name}/"  # the paths of a whole observation have none
                self.padded[name] = PADDED_ENCODERS[kind](entry, network, prefix, width)
        self.parts = nn.ModuleList([*self.entries.values(), *self.padded.values()])
        self.size = width + sum(part.size for part in self.padded.values())

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [part(inputs[name]) for name, part in self.entries.items()]
        parts += [part(inputs, parts) for part in self.padded.values()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def summary(self) -> str:
        return "; ".join(f"{name}: {part.summary()}" for name, part in (self.entries | self.padded).items())


class Items(nn.Module):
    """Encodes each item of a padded Sequence by its kind of space. The Sequence's paths start with `prefix`."""

    def __init__(self, items: Space, network: NetworkConfig, prefix: str, ordered: bool = False) -> None:
        super().__init__()
        self.path, self.present = prefix + ITEMS, prefix + PRESENT
        self.encoder = EncoderBySpace(item_space(items), network, self.path)
        self.ordered = ordered
        self.size = self.encoder.size + ordered * POSITION_WIDTH

    def forward(self, inputs: Tensors, context: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Return the [N, items, size] items, each followed by the [N, ...] `context`, and which of them are present."""
        present = inputs[self.present] > 0
        items = {name: part.flatten(0, 1) for name, part in inputs.items() if f"{name}/".startswith(f"{self.path}/")}
        parts = [torch.where(present[..., None], self.encoder(items).view(*present.shape, self.encoder.size), 0.0)]
        if self.ordered:
            parts.append(positions(present))
        parts += [part[:, None].expand(*present.shape, -1) for part in context]
        return torch.cat(parts, dim=-1), present


class SetEncoder(nn.Module):
    size = POOLED_WIDTH

    def __init__(self, space: Space, network: NetworkConfig, prefix: str, context: int) -> None:
        super().__init__()
        self.items = Items(_children(space)[ITEMS], network, prefix, network.ordered)
        self.layers = mlp([self.items.size + context, WIDTH, WIDTH], "relu", layer_norm=False)
        self.attention = SelfAttention()

    def forward(self, inputs: Tensors, context: list[Tensor]) -> Tensor:
        items, present = self.items(inputs, context)
        return pool(self.attention(self.layers(items), present), present)

    def summary(self) -> str:
        kind = "list" if self.items.ordered else "set"
        return f"{kind} of items with {self.items.encoder.size} features, self-attention"


class GraphEncoder(nn.Module):
    size = POOLED_WIDTH

    def __init__(self, space: Space, network: NetworkConfig, prefix: str, context: int) -> None:
        super().__init__()
        nodes, edges = (_children(_children(space)[key])[ITEMS] for key in (NODES, EDGES))
        self.nodes = Items(nodes, network, f"{prefix}{NODES}/", network.ordered)
        self.links, self.has_edge = f"{prefix}{EDGES}/{ITEMS}/{LINK}", f"{prefix}{EDGES}/{PRESENT}"
        features = [(key, entry) for key, entry in _children(edges).items() if key != LINK]
        self.edges = Items(Dict(features), network, f"{prefix}{EDGES}/") if features else None
        self.layers = mlp([self.nodes.size + context, WIDTH], "relu", layer_norm=False)
        self.passing = MessagePassing(0 if self.edges is None else self.edges.size)

    def forward(self, inputs: Tensors, context: list[Tensor]) -> Tensor:
        nodes, present = self.nodes(inputs, context)
        edges = None if self.edges is None else self.edges(inputs)[0]
        return pool(self.passing(self.layers(nodes), inputs[self.links], edges, inputs[self.has_edge] > 0), present)

    def summary(self) -> str:
        return f"graph of nodes with {self.nodes.encoder.size} features, message passing"


class OneOfEncoder(nn.Module):
    """Encodes a OneOf as each option's features, which are 0 unless it was chosen, and a flag for whether it was."""

    def __init__(self, space: Space, network: NetworkConfig, prefix: str, context: int) -> None:
        super().__init__()
        spaces = _children(_children(space)[OPTIONS]).items()
        options = [Items(_children(option)[ITEMS], network, f"{prefix}{OPTIONS}/{key}/") for key, option in spaces]
        self.options = nn.ModuleList(options)
        self.size: int = sum(option.size + 1 for option in options)

    def forward(self, inputs: Tensors, context: list[Tensor]) -> Tensor:
        return torch.cat([part.flatten(1).float() for option in self.options for part in option(inputs)], dim=1)

    def summary(self) -> str:
        return f"one of {len(self.options)} spaces"


PaddedEncoder = SetEncoder | GraphEncoder | OneOfEncoder
PADDED_ENCODERS: dict[str, type[PaddedEncoder]] = {ITEMS: SetEncoder, NODES: GraphEncoder, OPTIONS: OneOfEncoder}


class OwnEncoder(nn.Module):
    """The user's module. It gets a tensor for a plain space, and a dict by path for a Dict or Tuple."""

    def __init__(self, space: Space, choice: Choice, example: Tensors) -> None:
        super().__init__()
        self.names = list(example) if isinstance(space, Dict | Tuple) else None
        key = "model.network.encoder"
        factory, arguments = class_and_arguments(key, with_class_path(key, choice, "encoder"))
        with trying(key):
            self.module = factory(space, **arguments)
        if not isinstance(self.module, nn.Module):
            raise BadInput(f"{key} must be a Module, not a {type(self.module).__name__}.")
        self.size = count_outputs(key, self, example)

    def forward(self, inputs: Tensors) -> Tensor:
        return self.module({name: inputs[name] for name in self.names} if self.names else inputs["obs"])

    def summary(self) -> str:
        return f"{type(self.module).__name__} with {self.size} outputs"


def _children(space: Space) -> dict[str, Space]:
    assert isinstance(space, Dict | Tuple)
    return {str(key): child for key, child in (space.items() if isinstance(space, Dict) else enumerate(space))}


def _entries(space: Space, path: str) -> Iterator[tuple[str, Space]]:
    """Yield each leaf and each padded space, after its path."""
    if isinstance(space, Dict | Tuple) and not padding_kind(space):
        for key, child in _children(space).items():
            yield from _entries(child, f"{path}/{key}" if path else key)
    else:
        yield path or "obs", space


def _encoder_for(name: str, space: Space, layout: ImageLayout) -> Flat | OneHot | Words | CNN:
    if name.endswith(WORDS):
        return Words(space)
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHot(space)
    picture = Picture.of(space, layout)
    return Flat(space) if picture is None else CNN(picture)


def to_vectors(spaces: dict[str, Space], values: Tensors) -> Tensor:
    """Concatenate [N, ...] values into [N, width]. Discrete ones become one-hot, or all zeros if out of range."""
    parts = []
    for name, space in spaces.items():
        value = values[name].reshape(len(values[name]), -1)
        if isinstance(space, Discrete | MultiDiscrete):
            columns = zip(value.unbind(1), np.ravel(space.start).tolist(), choices_of(space), strict=True)
            parts += [part[:, None] == torch.arange(low, low + n, device=value.device) for part, low, n in columns]
        else:
            parts.append(value)
    return torch.cat([part.float() for part in parts], dim=1)
