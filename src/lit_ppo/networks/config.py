"""The keys under `model.network`."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from gymnasium.spaces import Box, Space
from torch import nn

from lit_ppo.envs.spaces.layout import Layout, width_of
from lit_ppo.seams import ActionHead, Body, Memory, ValueHead
from lit_ppo.support.errors import BadInput, choice, count, number, positive_or_none, suggestion

if TYPE_CHECKING:
    from lit_ppo.networks.policy import PolicySpec

Activation = Literal["tanh", "relu", "elu", "gelu", "silu"]
ImageLayout = Literal["auto", "channels_first", "channels_last", "flat"]

BODY_KEYS = ("hidden_sizes", "activation", "layer_norm")  # a body gets those that its constructor takes
CRITIC_KEYS = (*BODY_KEYS, "body", "encoder", "memory", "memory_size", "memory_layers")
MAX_WEIGHTS = 500_000_000
TOTAL_STD, LEAST_STD, MOST_STD = 2.5, 0.25, 1.5  # when `log_std_init` is auto


@dataclass
class NetworkConfig:
    """The actor's and the critic's network: an encoder, then memory if any, then the body, then the heads.

    Args:
        hidden_sizes: The width of each hidden layer.
        activation: The activation function after each hidden layer.
        layer_norm: Put a LayerNorm before each hidden layer's activation.
        shared: Whether actor and critic use the same encoder, memory and body.
        log_std_init: The initial log standard deviation of Box actions, on a scale where the bounds are -1 and 1.
            `auto` is a deviation of 2.5 over the number of actions, from 0.25 to 1.5.
        head: The action head for Box actions: `gaussian`, `beta`, `squashed`, `gsde` or `bins`. Your own `ActionHead`
            may be for any space.
        memory: The memory, if any: `gru`, `lstm`, `attention`, or your own `Memory`.
        memory_size: The width of each memory layer.
        memory_layers: The number of memory layers.
        image_layout: Which axis of an image or a grid has the channels. `flat` flattens them and uses no CNN.
        encoder: An encoder in place of the default for the observation space: `board`, a class path, or `{class_path:
            ..., init_args: {...}}`. Its first argument is the observation space.
        action_scale: The size of a typical Box action, for bounds that are very wide or missing. By default, the
            policy's range of [-1, 1] is stretched over any finite bounds.
        critic: Settings in which the critic differs from the actor: `hidden_sizes`, `activation`, `layer_norm`,
            `body`, `encoder`, `memory`, `memory_size` or `memory_layers`.
        ordered: Tell the network each item's place in a Sequence, and each node's index in a Graph. False suits sets,
            whose order means nothing.
        body: The layers after the encoder and the memory: `mlp`, `residual`, or your own `Body`.
        value_head: The critic's output and its loss: `scalar`, `categorical`, `none` for no critic at all, or your own
            `ValueHead`.
    """

    hidden_sizes: list[int] = field(default_factory=lambda: [128, 128])
    activation: Activation = "silu"
    layer_norm: bool = True
    shared: bool = False
    log_std_init: float | Literal["auto"] = "auto"
    memory: Literal["gru", "lstm", "attention"] | str | dict | type[Memory] | None = None
    memory_size: int = 64
    memory_layers: int = 1
    image_layout: ImageLayout = "auto"
    encoder: str | dict | type[nn.Module] | None = None
    head: Literal["gaussian", "beta", "squashed", "gsde", "bins"] | str | dict | type[ActionHead] = "gaussian"
    action_scale: float | None = None
    critic: dict | None = None
    ordered: bool = True
    body: Literal["mlp", "residual"] | str | dict | type[Body] = "mlp"
    value_head: Literal["scalar", "categorical", "none"] | str | dict | type[ValueHead] = "scalar"

    def __post_init__(self) -> None:
        self.hidden_sizes = [count("model.network.hidden_sizes", size) for size in self.hidden_sizes]
        self.activation = choice("model.network.activation", self.activation, get_args(Activation))
        if self.log_std_init != "auto":
            number("model.network.log_std_init", self.log_std_init, -20, 20)
        self.action_scale = positive_or_none("model.network.action_scale", self.action_scale)
        if isinstance(self.memory, str) and "." not in self.memory:
            self.memory = self.memory.lower()
        self.memory_size = count("model.network.memory_size", self.memory_size)
        self.memory_layers = count("model.network.memory_layers", self.memory_layers, high=100)
        self.image_layout = choice("model.network.image_layout", self.image_layout, get_args(ImageLayout))
        self.critic = self.critic or None
        self.of_critic()

    def log_std_for(self, action: Space) -> float:
        """A few actions need wide noise to find anything. With many, it adds up, and drowns what each of them does."""
        if self.log_std_init != "auto":
            return self.log_std_init
        std = TOTAL_STD / max(box_size(action), 1)
        return round(math.log(min(max(std, LEAST_STD), MOST_STD)), 2)

    def log_std_used(self, spec: "PolicySpec") -> float | Literal["auto"]:
        """Return `log_std_init` as a number, if there are Box actions and one number holds for all teams."""
        actions = [team.action for team, _ in spec.streams.values() if team.action is not None]
        used = {self.log_std_for(action) for action in actions if box_size(action)}
        return used.pop() if len(used) == 1 else self.log_std_init

    def of_critic(self) -> "NetworkConfig":
        if self.critic is None:
            return self
        if not isinstance(self.critic, dict):
            raise BadInput(f"model.network.critic must be a mapping, not {self.critic!r}.")
        if self.shared:
            raise BadInput("model.network.critic cannot be set when model.network.shared is true.")
        changes: dict[str, Any] = dict(self.critic)
        for key in changes.keys() - set(CRITIC_KEYS):
            hint = suggestion(str(key), CRITIC_KEYS) or f" It takes {', '.join(CRITIC_KEYS)}."
            raise BadInput(f"model.network.critic has no key {key!r}.{hint}")
        if not isinstance(sizes := changes.get("hidden_sizes", []), list | tuple):
            changes["hidden_sizes"] = [sizes]
        if not isinstance(changes.get("layer_norm", False), bool):
            raise BadInput(f"model.network.critic.layer_norm must be true or false, not {changes['layer_norm']!r}.")
        with blaming_critic_keys(self):
            return replace(self, **changes, critic=None)


@dataclass
class PolicyConfig:
    """All that a policy is built from, apart from its spaces."""

    network: NetworkConfig
    normalize_observations: bool = True
    normalize_values: bool = True
    value_heads: list[str] = field(default_factory=list)  # the reward signals whose return the critic also predicts


@contextmanager
def blaming_critic_keys(network: NetworkConfig) -> Iterator[None]:
    """In a refusal from the block, rename the keys that the user set under `model.network.critic`."""
    try:
        yield
    except BadInput as error:
        for key in network.critic or ():
            error.args = (re.sub(rf"model\.network\.{key}\b", f"model.network.critic.{key}", str(error)),)
        raise


def box_size(action: Space) -> int:
    return sum(width_of(leaf) for leaf in Layout(action, "action").leaves.values() if isinstance(leaf, Box))


def check_weights(weights: int, cause: str) -> None:
    """Refuse too many weights before they are allocated."""
    if weights > MAX_WEIGHTS:
        raise BadInput(f"{cause} gives {weights:,} weights; the limit is {MAX_WEIGHTS:,}.")
