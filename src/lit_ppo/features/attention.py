"""A memory that attends to a window of past steps: a small gated Transformer-XL (Parisotto et al. 2020)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from lit_ppo import BadInput, Memory
from lit_ppo.toolkit import check_weights, count, orthogonal

MAX_SIZE = 4096  # of the window and of each width
MAX_STATE = 50_000_000  # the numbers in one env's state
GATE_BIAS = 1.0  # so that a new layer passes on mostly its input
AGE_GAIN = 10.0  # scales the relative position bias, which must reach about 5 with Adam's small steps


class Attention(Memory):
    """Each step attends to itself and to the earlier steps of its episode that are in the window.

    The state is [M, layers, window, 2 x head_size + 1]: the key and the value of each past step, oldest first, and then
    a 1. A place that holds no step of this episode is all zeros.

    Args:
        window: How many earlier steps each layer sees.
        heads: The number of queries. They share one key and one value (Shazeer 2019), which keeps the state small.
        head_size: The width of each query, key and value.
    """

    is_large = True

    def __init__(
        self, inputs: int, size: int, memory_layers: int = 1, window: int = 64, heads: int = 4, head_size: int = 32
    ) -> None:
        super().__init__(inputs, size)
        count("attention's memory_size", size, high=MAX_SIZE)
        self.window = window = count("attention's window", window, high=MAX_SIZE)
        self.heads = heads = count("attention's heads", heads, high=MAX_SIZE)
        self.head_size = head_size = count("attention's head_size", head_size, high=MAX_SIZE)
        layer_weights = size * (4 * size + 2 * (heads + 1) * head_size) + heads * (window + 1)
        check_weights(size * inputs + memory_layers * layer_weights, "model.network.memory")
        if (state := memory_layers * window * (2 * head_size + 1)) > MAX_STATE:
            raise BadInput(
                f"attention's window x head_size x model.network.memory_layers gives each env a state of {state:,} "
                f"numbers; the limit is {MAX_STATE:,}."
            )
        self.embedding = nn.Linear(inputs + 1, size)
        self.layers = nn.ModuleList(Layer(size, window, heads, head_size) for _ in range(memory_layers))
        for part in self.modules():
            if isinstance(part, nn.Linear):
                orthogonal(part, gain=1.0)

    def initial_state(self) -> Tensor:
        return torch.zeros(len(self.layers), self.window, 2 * self.head_size + 1)

    def forward(self, x: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # Number the episodes of the window's steps and then of the chunk's: 0 is the one under way, and -1 is none.
        length = len(x)
        episode = first.T.long().cumsum(1)
        episodes = torch.cat([(state[:, 0, :, -1] > 0).long() - 1, episode], dim=1)
        places = torch.arange(self.window + length, device=x.device)
        age = places[self.window :, None] - places  # [L, window + L]
        visible = (episodes[:, None] == episode[:, :, None]) & (age >= 0) & (age <= self.window)

        # Positions are only relative, so a step must be told that it is an episode's first.
        x = self.embedding(torch.cat([x, first[..., None].float()], dim=-1)).transpose(0, 1)
        caches = []
        for layer, cache in zip(self.layers, state.unbind(1), strict=True):
            x, cache = layer(x, cache, age.clamp(0, self.window), visible)
            caches.append(cache[:, length:])
        is_kept = episodes[:, length:] == episode[:, -1:]
        return x.transpose(0, 1), torch.stack(caches, dim=1).mul_(is_kept[:, None, :, None])

    def working_size(self, length: int) -> int:
        """Count the attention weights and the cache that one chunk of this length needs."""
        return len(self.layers) * (self.window + length) * (length * (self.heads + 1) + 2 * self.head_size)

    def extra_repr(self) -> str:
        return f"window={self.window}"


class Layer(nn.Module):
    """Attention and then a feed-forward block. Each reads a normalised copy of x, and adds to x through a gate."""

    def __init__(self, size: int, window: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.norm = nn.LayerNorm(size)
        self.queries = nn.Linear(size, heads * head_size)
        self.key_and_value = nn.Linear(size, 2 * head_size)
        self.output = nn.Linear(heads * head_size, size)
        self.feed_forward = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size))
        self.gates = nn.Linear(size, 2 * size)
        # A learned relative position bias. The first head starts out favouring recent steps, and the last with no bias.
        steepness = torch.linspace(2, 0, heads) if heads > 1 else torch.zeros(1)
        self.age_logits = nn.Parameter(-steepness[:, None] * torch.arange(window + 1).log1p() / AGE_GAIN)

    def forward(self, x: Tensor, cache: Tensor, age: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Map [M, L, size] to the same. Also return the [M, window, ...] cache, with these L steps added."""
        normalized = self.norm(x)
        cache = torch.cat([cache, pad(self.key_and_value(normalized), (0, 1), value=1.0)], dim=1)
        # The cache's rows are an odd number apart, and CUDA's efficient kernel needs a multiple of 4.
        keys, values = (part.contiguous() for part in cache[:, None, :, :-1].split(self.head_size, dim=-1))
        # The heads share their keys, so their queries can go through as one head's, [M, 1, L x heads, head_size].
        queries = self.queries(normalized).view(x.shape[0], 1, -1, self.head_size)
        bias = torch.where(visible[:, :, None], (AGE_GAIN * self.age_logits)[:, age].transpose(0, 1), -torch.inf)
        recalled = scaled_dot_product_attention(queries, keys, values, bias.flatten(1, 2)[:, None])

        first_gate, second_gate = (self.gates(normalized) - GATE_BIAS).sigmoid().chunk(2, dim=-1)
        x = x + first_gate * self.output(recalled.reshape(*x.shape[:2], -1))
        return x + second_gate * self.feed_forward(x), cache
