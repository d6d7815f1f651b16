"""The policy: everything between a raw observation and an action that the env takes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lit_ppo.batch import Step, Tensors
from lit_ppo.errors import BadInput, count, number
from lit_ppo.networks.distributions import Joint
from lit_ppo.networks.encoders import Encoder
from lit_ppo.networks.heads import head_for
from lit_ppo.networks.layers import ACTIVATIONS, OutputLayer, mlp
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.plain import plain
from lit_ppo.spaces import Layout, Spec

MAX_WEIGHTS = 500_000_000
NOISE_BLOCK = 128  # steps of noise drawn at once


@dataclass
class NetworkConfig:
    """The actor's and the critic's network.

    Args:
        hidden_sizes: The width of each hidden layer.
        activation: What follows each hidden layer.
        shared: Whether actor and critic use the same hidden layers.
        log_std_init: The first log-deviation of Box actions, where the bounds count as -1 and 1.
    """

    hidden_sizes: list[int] = field(default_factory=lambda: [64, 64])
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = "tanh"
    shared: bool = False
    log_std_init: float = 0.0

    def __post_init__(self) -> None:
        self.hidden_sizes = [count("model.network.hidden_sizes", size) for size in self.hidden_sizes]
        number("model.network.log_std_init", self.log_std_init, -20, 20)
        if self.activation not in ACTIVATIONS:
            raise BadInput(f"model.network.activation must be one of {list(ACTIVATIONS)}, not {self.activation!r}.")


class ActorCritic(nn.Module):
    """Holds no episode state. Every method takes steps of any leading shape."""

    def __init__(
        self, spec: Spec, network: NetworkConfig, normalize_observations: bool, normalize_values: bool
    ) -> None:
        super().__init__()
        self.spec, self.network = spec, network
        self.normalize_observations, self.normalize_values = normalize_observations, normalize_values

        self.encoder = Encoder(spec.observation, normalize_observations)
        sizes = [self.encoder.size, *network.hidden_sizes]
        if (weights := sum(inputs * outputs for inputs, outputs in pairwise(sizes))) > MAX_WEIGHTS:
            raise BadInput(f"model.network.hidden_sizes gives {weights:,} weights; the limit is {MAX_WEIGHTS:,}.")
        self.actor = mlp(sizes, network.activation)
        self.critic = None if network.shared else mlp(sizes, network.activation)
        leaves = Layout(spec.action, "action").leaves
        self.heads = {name: head_for(name, leaf, sizes[-1], network.log_std_init) for name, leaf in leaves.items()}
        self.action_heads = nn.ModuleList(self.heads.values())
        self.value_head = OutputLayer(sizes[-1], 1, gain=1.0)

        # The critic's output is in normalised returns of scaled rewards. These two lead back to raw rewards.
        self.value_normalizer = Normalizer(min_var=0.01, decay=0.999)
        self.reward_normalizer = Normalizer()

    @property
    def device(self) -> torch.device:
        return self.value_head.weight.device

    def forward(self, step: Step) -> tuple[Joint, Tensor]:
        """The action distribution and the critic's output."""
        inputs = self.encoder(step.obs)
        actor_features = self.actor(inputs)
        critic_features = actor_features if self.critic is None else self.critic(inputs)
        shape = step.first.shape
        return self._distribution(actor_features.view(*shape, -1)), self.value_head(critic_features).view(shape)

    def act(self, step: Step, memory: Any, noise: Iterator[Tensors] | None = None) -> tuple[Tensors, Any, dict]:
        """The roller's policy, for [B] steps: greedy, or sampled with `noise`. Only the actor runs."""
        distribution = self._distribution(self.actor(self.encoder(step.obs)))
        sample = distribution.sample(None if noise is None else next(noise))
        action = {name: head.to_env(sample[name]) for name, head in self.heads.items()}
        return action, memory, {"sample": sample}

    def noise(self, streams: int, generator: torch.Generator) -> Iterator[Tensors]:
        """Endless noise for `act`, drawn in blocks because a draw at each step is slow."""
        while True:
            blocks = [head.noise((NOISE_BLOCK, streams), generator).to(self.device) for head in self.heads.values()]
            for parts in zip(*blocks, strict=True):
                yield dict(zip(self.heads, parts, strict=True))

    def raw_value(self, step: Step) -> Tensor:
        """The value in the env's own reward units."""
        return self.value_normalizer.inverse(self(step)[1]) * self.reward_normalizer.std

    def _distribution(self, features: Tensor) -> Joint:
        return Joint({name: head(features) for name, head in self.heads.items()})

    def blueprint(self) -> dict[str, Any]:
        """What `from_blueprint` needs, as plain data that names no code."""
        return {
            "spec": self.spec.to_plain(),
            "network": plain(self.network),
            "normalize_observations": self.normalize_observations,
            "normalize_values": self.normalize_values,
        }

    @classmethod
    def from_blueprint(cls, blueprint: dict[str, Any]) -> "ActorCritic":
        spec, network = Spec.from_plain(blueprint["spec"]), NetworkConfig(**blueprint["network"])
        with torch.random.fork_rng(devices=[]):  # saved weights replace these, so leave the caller's stream alone
            return cls(spec, network, blueprint["normalize_observations"], blueprint["normalize_values"])

    def check_fits(self, blueprint: dict[str, Any]) -> None:
        """Refuse weights that were trained on other spaces or with another network."""
        if (spec := Spec.from_plain(blueprint["spec"])) != self.spec:
            raise BadInput(f"The checkpoint was trained on {spec}, but data.env has {self.spec}.")
        for key, value in self.blueprint().items():
            if key != "spec" and blueprint[key] != value:
                raise BadInput(
                    f"model.{key} cannot change on resume: the checkpoint has {blueprint[key]}, not {value}."
                )
