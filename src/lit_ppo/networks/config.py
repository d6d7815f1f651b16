"""The keys under `model.network`."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from torch import nn

from lit_ppo.errors import BadInput, choice, count, number

Activation = Literal["tanh", "relu", "elu", "gelu", "silu"]
Cell = Literal["gru", "lstm"]
ImageLayout = Literal["auto", "channels_first", "channels_last", "flat"]

MAX_WEIGHTS = 500_000_000


@dataclass
class NetworkConfig:
    """The actor's and the critic's network: an encoder, then memory if any, then the hidden layers.

    Args:
        hidden_sizes: The width of each hidden layer.
        activation: What follows each hidden layer.
        layer_norm: Put a LayerNorm before each of those activations.
        shared: Whether actor and critic use the same encoder, memory and hidden layers.
        log_std_init: The first log-deviation of Box actions, where the bounds count as -1 and 1.
        memory: The recurrent cell, if any.
        memory_size: The width of each recurrent layer.
        memory_layers: How many recurrent layers there are.
        image_layout: Where the channels of images and grids are. `flat` gives them to the hidden layers with no CNN.
        encoder: Your own module in place of the encoders that the spaces choose: a class path, or
            `{class_path: ..., init_args: {...}}`. It is given the observation space first.
    """

    hidden_sizes: list[int] = field(default_factory=lambda: [64, 64])
    activation: Activation = "tanh"
    layer_norm: bool = False
    shared: bool = False
    log_std_init: float = 0.0
    memory: Cell | None = None
    memory_size: int = 64
    memory_layers: int = 1
    image_layout: ImageLayout = "auto"
    encoder: str | dict | type[nn.Module] | None = None

    def __post_init__(self) -> None:
        self.hidden_sizes = [count("model.network.hidden_sizes", size) for size in self.hidden_sizes]
        self.activation = choice("model.network.activation", self.activation, get_args(Activation))
        number("model.network.log_std_init", self.log_std_init, -20, 20)
        if self.memory is not None:
            self.memory = choice("model.network.memory", self.memory, get_args(Cell))
        self.memory_size = count("model.network.memory_size", self.memory_size)
        self.memory_layers = count("model.network.memory_layers", self.memory_layers, high=100)
        self.image_layout = choice("model.network.image_layout", self.image_layout, get_args(ImageLayout))


def check_weights(weights: int, cause: str) -> None:
    """Before they are allocated."""
    if weights > MAX_WEIGHTS:
        raise BadInput(f"{cause} gives {weights:,} weights; the limit is {MAX_WEIGHTS:,}.")
