"""Encoders, which map the entries that `Inputs` gives to one vector for each step, [N, size]."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from lit_ppo.envs.spaces.layout import WORDS_KEY, children, choices_of, shape_of
from lit_ppo.envs.spaces.padded_spaces import EDGES, ITEMS, LINK, NODES, OPTIONS, PRESENT, item_space, padding_kind
from lit_ppo.networks.config import ImageLayout, NetworkConfig, check_weights
from lit_ppo.networks.inputs import Picture
from lit_ppo.networks.layers import Linear, count_outputs, mlp, orthogonal, trying
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import Choice, class_and_arguments
from lit_ppo.support.plugins import with_class_path
from lit_ppo.types import Tensors

# Channels, kernel, stride and padding of each convolution, then the width of the linear layer.
NATURE_CNN = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512  # Mnih et al. 2015
SMALL_CNN = [(16, 3, 1, 1), (32, 3, 2, 1)], 128

# For sets and graphs:
WIDTH = 64
HEADS = 4
HOPS = 3  # rounds of message passing
EDGE_CHANNELS = 3  # the most weights that an edge's features are reduced to
POOLED_WIDTH = 2 * WIDTH + 1
WAVES = 6  # that encode a position. Their lengths go from 4 items to more than the most that there can be
POSITION_WIDTH = 4 * WAVES


class Flat(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.size = math.prod(shape_of(space))
        self.summary = f"{self.size} number{'s' * (self.size > 1)}"

    def forward(self, x: Tensor) -> Tensor:
        return x if x.dim() == 2 else x.reshape(-1, self.size)


class OneHot(nn.Module):
    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        choices = choices_of(space)
        self.size = sum(choices)
        offsets = torch.tensor([0, *accumulate(choices[:-1])]) - torch.tensor(space.start.astype(int)).flatten()
        self.offsets: Tensor = nn.Buffer(offsets, persistent=False)
        self.summary = f"one-hot of {self.size}"

    def forward(self, x: Tensor) -> Tensor:
        index = x.reshape(-1, len(self.offsets)) + self.offsets
        return torch.zeros(x.shape[0], self.size, device=x.device).scatter_(1, index, 1.0)


class Words(nn.Linear):
    """Sums a learned vector for each hashed word, so that a text's many slots do not outweigh the other entries."""

    def __init__(self, space: Space) -> None:
        super().__init__(slots := shape_of(space)[0], slots // 8, bias=False)
        self.size = self.out_features
        nn.init.orthogonal_(self.weight, gain=0.5)  # small, or each goal would start as a task of its own
        self.summary = f"text, as {self.size} numbers"


class CNN(nn.Module):
    """The Nature CNN for an image, and a small one for a grid."""

    def __init__(self, picture: Picture) -> None:
        super().__init__()
        self.picture = picture
        convolutions, self.size = NATURE_CNN if picture.is_image else SMALL_CNN
        layers: list[nn.Module] = []
        channels, sides = picture.channels, picture.sides
        for outputs, kernel, stride, padding in convolutions:
            layers += [orthogonal(nn.Conv2d(channels, outputs, kernel, stride, padding)), nn.ReLU(inplace=True)]
            channels = outputs
            sides = tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
        features = channels * math.prod(sides)
        check_weights(features * self.size, f"data.env's {picture}")
        self.layers = nn.Sequential(*layers, nn.Flatten(), orthogonal(Linear(features, self.size)), nn.ReLU())
        self.summary = f"{self.picture}, {'Nature' if self.picture.is_image else 'small'} CNN"

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, -3) if self.picture.channels_last else x
        x = x.reshape(-1, self.picture.channels, *self.picture.sides)
        # With a pixel's channels side by side in memory, a step on the CPU takes a quarter less time.
        return self.layers(x.contiguous(memory_format=torch.channels_last) if self.picture.is_image else x)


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
        self.summary: str = "; ".join(f"{name}: {part.summary}" for name, part in (self.entries | self.padded).items())

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [part(inputs[name]) for name, part in self.entries.items()]
        parts += [part(inputs, parts) for part in self.padded.values()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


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
        self.summary = (
            f"{'list' if network.ordered else 'set'} of items with {self.items.encoder.size} features, self-attention"
        )

    def forward(self, inputs: Tensors, context: list[Tensor]) -> Tensor:
        items, present = self.items(inputs, context)
        return pool(self.attention(self.layers(items), present), present)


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
        self.summary = f"graph of nodes with {self.nodes.encoder.size} features, message passing"

    def forward(self, inputs: Tensors, context: list[Tensor]) -> Tensor:
        nodes, present = self.nodes(inputs, context)
        edges = None if self.edges is None else self.edges(inputs)[0]
        return pool(self.passing(self.layers(nodes), inputs[self.links], edges, inputs[self.has_edge] > 0), present)


class OneOfEncoder(nn.Module):
    """Encodes a OneOf as each option's features, which are 0 unless it was chosen, and a flag for whether it was."""

    def __init__(self, space: Space, network: NetworkConfig, prefix: str, context: int) -> None:
        super().__init__()
        spaces = _children(_children(space)[OPTIONS]).items()
        options = [Items(_children(option)[ITEMS], network, f"{prefix}{OPTIONS}/{key}/") for key, option in spaces]
        self.options = nn.ModuleList(options)
        self.size: int = sum(option.size + 1 for option in options)
        self.summary = f"one of {len(self.options)} spaces"

    def forward(self, inputs: Tensors, context: list[Tensor]) -> Tensor:
        return torch.cat([part.flatten(1).float() for option in self.options for part in option(inputs)], dim=1)


PaddedEncoder = SetEncoder | GraphEncoder | OneOfEncoder
PADDED_ENCODERS: dict[str, type[PaddedEncoder]] = {ITEMS: SetEncoder, NODES: GraphEncoder, OPTIONS: OneOfEncoder}


class OwnEncoder(nn.Module):
    """The user's module. It gets a tensor for a plain space, and a dict by path for a Dict or Tuple.

    Attributes:
        has_weights: Whether they were loaded, so that the module's own `load_pretrained` is not needed.
    """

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
        self.summary = f"{type(self.module).__name__} with {self.size} outputs"
        self.has_weights = False
        self.register_load_state_dict_post_hook(_note_loaded)

    def load_pretrained(self) -> None:
        if callable(load := getattr(self.module, "load_pretrained", None)):
            try:
                load()
            except Exception as error:
                raise BadInput(f"model.network.encoder's load_pretrained failed ({one_line(error)}).") from error

    def forward(self, inputs: Tensors) -> Tensor:
        return self.module({name: inputs[name] for name in self.names} if self.names else inputs["obs"])


def _note_loaded(encoder: OwnEncoder, _: object) -> None:
    encoder.has_weights = True


def _children(space: Space) -> dict[str, Space]:
    return {str(key): child for key, child in children(space)}


def _entries(space: Space, path: str) -> Iterator[tuple[str, Space]]:
    """Yield each leaf and each padded space, after its path."""
    if isinstance(space, Dict | Tuple) and not padding_kind(space):
        for key, child in _children(space).items():
            yield from _entries(child, f"{path}/{key}" if path else key)
    else:
        yield path or "obs", space


def _encoder_for(name: str, space: Space, layout: ImageLayout) -> Flat | OneHot | Words | CNN:
    if name.endswith(WORDS_KEY):
        return Words(space)
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHot(space)
    picture = Picture.of(space, layout)
    return Flat(space) if picture is None else CNN(picture)


def choices_by_path(spaces: Mapping[str, Space]) -> dict[str, list[tuple[int, int]]]:
    """Return where the choices of each discrete element start and stop. A compiled loop cannot read NumPy's numbers."""
    choices: dict[str, list[tuple[int, int]]] = {name: [] for name in spaces}
    for name, space in spaces.items():
        if isinstance(space, Discrete | MultiDiscrete):
            starts = np.ravel(space.start).tolist()
            choices[name] = [(start, start + n) for start, n in zip(starts, choices_of(space), strict=True)]
    return choices


def to_vectors(choices: Mapping[str, list[tuple[int, int]]], values: Tensors) -> Tensor:
    """Concatenate [N, ...] values into [N, width]. Discrete ones become one-hot, or all zeros if out of range."""
    parts = []
    for name, ranges in choices.items():
        value = values[name].reshape(len(values[name]), -1)
        if ranges:
            columns = zip(value.unbind(1), ranges, strict=True)
            parts += [part[:, None] == torch.arange(*bounds, device=value.device) for part, bounds in columns]
        else:
            parts.append(value)
    return torch.cat([part.float() for part in parts], dim=1)


# The layers for sets and graphs. Their items are [N, items, width], and `present` is [N, items]. The padding changes no
# output, and the items' order does so only through `positions`.


def positions(present: Tensor) -> Tensor:
    """Return [N, items, POSITION_WIDTH]: sines and cosines of each item's distance from the first and from the last."""
    index = present.cumsum(1).float() - 1
    distances = torch.stack([index, index[:, -1:] - index], dim=-1)
    angles = (distances[..., None] * 1.5 * 0.3 ** torch.arange(WAVES, device=present.device)).flatten(2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class SelfAttention(nn.Module):
    """Lets each item attend to the others, as in the Set Transformer (Lee et al. 2019)."""

    def __init__(self) -> None:
        super().__init__()
        self.project = orthogonal(nn.Linear(WIDTH, 3 * WIDTH), gain=1.0)
        self.output = orthogonal(nn.Linear(WIDTH, WIDTH), gain=0.1)

    def forward(self, items: Tensor, present: Tensor) -> Tensor:
        queries, keys, values = self.project(items).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        visible = present | ~present.any(1, keepdim=True)  # attending to nothing gives NaN in some runtimes
        others = scaled_dot_product_attention(queries, keys, values, visible[:, None, None])
        return (items + self.output(others.transpose(1, 2).flatten(2))).relu()


class MessagePassing(nn.Module):
    """Gives each node the sums of the nodes that link to it and of those that it links to, `HOPS` times over.

    Each edge is used once with a weight of 1, and once with each of a few weights that are computed from its features,
    as in a relational GCN (Schlichtkrull et al. 2018).
    """

    def __init__(self, edge_width: int) -> None:
        super().__init__()
        channels = min(edge_width, EDGE_CHANNELS)
        self.weigh = mlp([edge_width, 16, channels], "tanh", layer_norm=False) if channels else None
        inputs = WIDTH * (1 + 2 * (1 + channels))
        self.hops = nn.ModuleList(mlp([inputs, WIDTH], "relu", layer_norm=True) for _ in range(HOPS))

    def forward(self, nodes: Tensor, links: Tensor, features: Tensor | None, has_edge: Tensor) -> Tensor:
        """`links` are [N, edges, 2], `features` are [N, edges, edge_width], and `has_edge` is [N, edges]."""
        count = nodes.shape[1]
        weights = has_edge[..., None].to(nodes.dtype)
        if self.weigh is not None:
            weights = torch.cat([weights, weights * self.weigh(features)], dim=-1)
        # The edges are scattered once into adjacency matrices, so that a hop is one product, however many there are.
        place = ((links[..., 0] * count + links[..., 1]) * has_edge)[..., None].expand_as(weights)
        zeros = weights.new_zeros(nodes.shape[0], count * count, weights.shape[-1])
        outgoing = zeros.scatter_add(1, place, weights).unflatten(1, (count, count))  # [N, from, to, channels]
        adjacency = torch.cat([outgoing, outgoing.transpose(1, 2)], dim=-1).transpose(2, 3).flatten(1, 2)
        for hop in self.hops:
            messages = (adjacency @ nodes).reshape(nodes.shape[0], count, -1)
            nodes = nodes + hop(torch.cat([nodes, messages], dim=-1))
        return nodes


def pool(items: Tensor, present: Tensor) -> Tensor:
    """Concatenate the maximum and the mean of non-negative items, and log(1 + their number). An empty set gives 0."""
    items = items * present[..., None]
    count = present.sum(1, keepdim=True).to(items.dtype)
    return torch.cat([items.amax(1), items.sum(1) / count.clamp(min=1), count.log1p()], dim=1)
