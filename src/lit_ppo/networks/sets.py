"""The layers for sets and graphs. Their items are [N, items, width], and `present` is [N, items].

The padding changes no output, and the items' order does so only through `positions`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from lit_ppo.networks.layers import mlp, orthogonal

WIDTH = 64
HEADS = 4
HOPS = 3  # rounds of message passing
EDGE_CHANNELS = 3  # the most weights that an edge's features are reduced to
POOLED_WIDTH = 2 * WIDTH + 1
WAVES = 6  # that encode a position. Their lengths go from 4 items to more than the most that there can be
POSITION_WIDTH = 4 * WAVES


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
