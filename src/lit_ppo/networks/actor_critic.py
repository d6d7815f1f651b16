"""The policy: everything between a raw observation and an action that the env takes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.batch import Step, Tensors
from lit_ppo.errors import BadInput
from lit_ppo.masks import MaskLayout
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.distributions import Joint
from lit_ppo.networks.heads import head_for
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.layers import OutputLayer
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.networks.tower import Tower
from lit_ppo.plain import differs, plain
from lit_ppo.spaces import Layout, Spec

NOISE_STEPS, NOISE_NUMBERS = 128, 2**22  # the most that is drawn at once


class ActorCritic(nn.Module):
    """Holds no episode state.

    Steps are [M], or chunks of [L, M]. `memory` is [M, *memory_shape], from before their first step, and None for a
    network without memory. It is cleared wherever `step.first` is true.
    """

    saw_masks: Tensor

    def __init__(
        self, spec: Spec, network: NetworkConfig, normalize_observations: bool, normalize_values: bool
    ) -> None:
        super().__init__()
        self.spec, self.network = spec, network
        self.normalize_observations, self.normalize_values = normalize_observations, normalize_values

        self.inputs = Inputs(spec.observation, network.image_layout, normalize_observations)
        self.actor = Tower(spec.observation, network, self.inputs)
        self.critic = None if network.shared else Tower(spec.observation, network, self.inputs)
        self.towers = [self.actor] if self.critic is None else [self.actor, self.critic]
        self.memory_shape = None if self.actor.memory is None else (len(self.towers), *self.actor.memory.state_shape)

        leaves, size = Layout(spec.action, "action").leaves, self.actor.size
        self.heads = {name: head_for(name, leaf, size, network.log_std_init) for name, leaf in leaves.items()}
        self.action_heads = nn.ModuleList(self.heads.values())
        self.value_head = OutputLayer(size, 1, gain=1.0)
        self.masks = MaskLayout(spec.action)
        self.register_buffer("saw_masks", torch.tensor(False))  # so that `Agent` can warn when it is given none

        # The critic's output is in normalised returns of scaled rewards. These two lead back to raw rewards.
        self.value_normalizer = Normalizer(min_var=0.01, decay=0.999)
        self.reward_normalizer = Normalizer()

    @property
    def device(self) -> torch.device:
        return self.value_head.weight.device

    def forward(self, step: Step, memory: Tensor | None) -> tuple[Joint, Tensor]:
        """The action distribution and the critic's output."""
        inputs, shape = self.inputs(step.obs), step.first.shape
        features = [tower(inputs, step.first, state)[0] for tower, state in self._with_states(memory)]
        return self._distribution(features[0].view(*shape, -1), step), self.value_head(features[-1]).view(shape)

    def act(self, step: Step, memory: Any, noise: Iterator[Tensors] | None = None) -> tuple[Tensors, Any, dict]:
        """The roller's policy, for [B] steps: greedy, or sampled with `noise`. The critic only keeps its memory up."""
        inputs, extras = self.inputs(step.obs), dict[str, Any]()
        if self.memory_shape is None:
            features, _ = self.actor(inputs, step.first, None)
        else:
            extras["memory"] = memory
            states = [tower.remember(inputs, step.first, state) for tower, state in self._with_states(memory)]
            features, memory = self.actor.layers(states[0][0]), _join(states)
        sample = extras["sample"] = self._distribution(features, step).sample(None if noise is None else next(noise))
        return {name: head.to_env(sample[name]) for name, head in self.heads.items()}, memory, extras

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        """The memory after `step`."""
        inputs = self.inputs(step.obs)
        return _join([tower.remember(inputs, step.first, state) for tower, state in self._with_states(memory)])

    def blank_memory(self, streams: int) -> Tensor | None:
        return None if self.memory_shape is None else torch.zeros(streams, *self.memory_shape, device=self.device)

    def noise(self, streams: int, generator: torch.Generator) -> Iterator[Tensors]:
        """Endless noise for `act`, drawn in blocks because a draw at each step is slow."""
        heads = self.heads.values()
        steps = min(NOISE_STEPS, NOISE_NUMBERS // (streams * sum(head.size for head in heads)) + 1)
        while True:
            blocks = [head.noise((steps, streams), generator).to(self.device) for head in heads]
            for parts in zip(*blocks, strict=True):
                yield dict(zip(self.heads, parts, strict=True))

    def raw_value(self, step: Step, memory: Tensor | None) -> Tensor:
        """The value in the env's own reward units."""
        return self.value_normalizer.inverse(self(step, memory)[1]) * self.reward_normalizer.std

    def _with_states(self, memory: Tensor | None) -> Iterator[tuple[Tower, Tensor | None]]:
        return zip(self.towers, [None] * len(self.towers) if memory is None else memory.unbind(1), strict=True)

    def _distribution(self, features: Tensor, step: Step) -> Joint:
        mask = step.action_mask
        masks = {} if mask is None else {name: mask[..., place] for name, place in self.masks.slices.items()}
        return Joint({name: head(features, masks.get(name)) for name, head in self.heads.items()})

    def summary(self) -> str:
        network = self.network
        memory = [f"{network.memory.upper()} {[network.memory_size] * network.memory_layers}"] if network.memory else []
        stages = [self.actor.encoder.summary(), *memory, *[f"MLP {network.hidden_sizes}"] * bool(network.hidden_sizes)]
        return f"Network, {'shared by' if network.shared else 'one each for'} actor and critic: {' -> '.join(stages)}"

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
            if key != "spec" and differs(blueprint[key], value):
                raise BadInput(
                    f"model.{key} cannot change on resume: the checkpoint has {blueprint[key]}, not {value}."
                )


def _join(outputs: list[tuple[Tensor, Any]]) -> Tensor:
    return torch.stack([state for _, state in outputs], dim=1)
