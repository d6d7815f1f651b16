"""The actor-critic: everything between a raw observation and an action that the env takes.

    observation -> `Inputs` -+-> actor's `Tower`  -> action heads -> distribution -> sample -> the env's action
                             +-> critic's `Tower` -> value head   -> value

`towers` lists the actor's and then the critic's. The action heads read the first, and the value heads the last, so a
shared network, a policy with no critic and a critic with no actions are all the case of one tower.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn.functional import pad

from lit_ppo.envs.spaces.layout import Layout, Spec, width_of
from lit_ppo.envs.spaces.masks import MaskLayout
from lit_ppo.networks.config import BODY_KEYS, NetworkConfig, PolicyConfig, blaming_critic_keys
from lit_ppo.networks.distributions import Distribution, Joint
from lit_ppo.networks.encoders import EncoderBySpace, OwnEncoder, choices_by_path, to_vectors
from lit_ppo.networks.heads import build_heads
from lit_ppo.networks.inputs import Inputs, example_observations
from lit_ppo.networks.layers import ACTIVATIONS, OutputLayer, count_outputs, full_precision
from lit_ppo.networks.memory import StatePacker
from lit_ppo.networks.normalizers import ReturnNormalizer
from lit_ppo.networks.policy import Acted, Policy
from lit_ppo.networks.value_heads import NoValue, build_value_head, needs_critic_tower, read_value
from lit_ppo.seams import Body, Memory
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import arguments_of
from lit_ppo.support.plugins import build_plugin
from lit_ppo.types import Output, Step, Tensors

VALUE_DECAY = 0.999  # of the statistics of the critic's targets, at each epoch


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
            self.encoder = OwnEncoder(space, network.encoder, inputs(example_observations(Layout(space, "obs").leaves)))
        else:
            self.encoder = EncoderBySpace(spaces[0], network)
        self.extra_encoder = EncoderBySpace(spaces[1], network) if len(spaces) > 1 else None
        self.encoders = [encoder for encoder in (self.encoder, self.extra_encoder) if encoder is not None]
        width = sum(encoder.size for encoder in self.encoders)

        self.memory = None
        self.state_shape: tuple[int, ...] = (0,)
        if network.memory:
            self.memory = build_plugin(
                "model.network.memory",
                network.memory,
                Memory,
                width,
                network.memory_size,
                memory_layers=network.memory_layers,
            )
            self.packer = StatePacker(self.memory.initial_state())
            self.state_shape = self.packer.shape
            width = self.memory.size

        settings = {key: getattr(network, key) for key in BODY_KEYS}
        self.layers = build_plugin("model.network.body", network.body, Body, width, **settings)
        self.size = count_outputs("model.network.body", self.layers, torch.zeros(2, width))

    def forward(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> Tensor:
        return self.layers(self.encode(inputs, first, state)[0])

    def encode(self, inputs: Tensors, first: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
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
        stages = ["; ".join(encoder.summary for encoder in self.encoders)]
        if self.memory is not None:
            widths = [self.memory.size] * self.network.memory_layers
            stages.append(f"{type(self.memory).__name__} {widths} {self.memory.extra_repr()}".strip())
        if sizes := [self.size] if self.body_ignores("hidden_sizes") else self.network.hidden_sizes:
            stages.append(f"{type(self.layers).__name__} {sizes}")
        return " -> ".join(stages)

    def body_ignores(self, key: str) -> bool:
        """Return whether the body neither takes this one of `BODY_KEYS`, nor happens to be as that asks."""
        layer = {"activation": ACTIVATIONS[self.network.activation], "layer_norm": nn.LayerNorm}.get(key)
        has_layer = any(type(part) is layer for part in self.layers.modules())
        wants_layer = key != "layer_norm" or self.network.layer_norm
        return isinstance(self.layers, Body) and has_layer != wants_layer and key not in arguments_of(type(self.layers))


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


class ActorCritic(Policy):
    """The networks of one agent, or of several that share them. It holds no episode state.

    Steps are [M], or chunks of [L, M]. `memory` is [M, *memory_shape], from before their first step, and None for a
    network without memory. It is cleared wherever `step.first` is true.

    Args:
        team: Its name, if there are several.
        memory_layout: How its memory is stored, if that must suit the other teams' too.
    """

    spec: Spec

    def __init__(
        self, spec: Spec, config: PolicyConfig, team: str = "", memory_layout: MemoryLayout | None = None
    ) -> None:
        super().__init__(spec, config)
        network = config.network
        self.team = team
        self._observations = spec.leaves
        self._actions = {} if spec.action is None else Layout(spec.action, "action").leaves
        self._observation_choices = choices_by_path(self._observations)
        self._action_choices = choices_by_path(self._actions)
        self.observation_size = sum(map(width_of, self._observations.values()))
        self.action_size = sum(map(width_of, self._actions.values()))

        self.inputs = Inputs(self._observations, network.image_layout, config.normalize_observations)
        self.actor = None
        if spec.action is not None:
            self.actor = Tower(spec.observation, spec.extra_inputs(for_critic=False), network, self.inputs)
            self.masks = MaskLayout(spec.action)
        self.critic = None
        if needs_critic_tower(spec, config):
            with blaming_critic_keys(network):
                self.critic = Tower(spec.observation, spec.extra_inputs(True), network.of_critic(), self.inputs)
        self.towers = [tower for tower in (self.actor, self.critic) if tower is not None]
        self.actor_inputs = self.towers[0].entries
        self.feature_size = self.towers[0].size

        memory_layout = memory_layout or MemoryLayout.of(self.towers)
        self.memory_shape = memory_layout.shape(len(self.towers))
        self.has_large_memory = memory_layout.is_large

        self.heads = build_heads(spec.action, self.feature_size, network)
        self.action_heads = nn.ModuleList(self.heads.values())
        self.saw_masks: Tensor = nn.Buffer(torch.tensor(False))  # so that `Agent` can refuse to act without one

        # The critic predicts normalised returns of scaled rewards. The normalisers convert that back to raw units.
        self.value_head: nn.Module = build_value_head(spec, config, self.towers[-1].size)
        self.value_normalizer = ReturnNormalizer(VALUE_DECAY)
        self.reward_normalizer = ReturnNormalizer()

        # A signal's value starts at 0 and is always normalised, so that the signal's unit does not matter.
        signals = config.value_heads if self.has_critic else []
        self.signal_heads = {name: OutputLayer(self.towers[-1].size, 1, gain=0.0) for name in signals}
        self.signal_normalizers = {name: ReturnNormalizer(VALUE_DECAY) for name in signals}
        for name in signals:
            self.add_module(f"{name}_head", self.signal_heads[name])
            self.add_module(f"{name}_normalizer", self.signal_normalizers[name])

    @property
    def has_critic(self) -> bool:
        return not isinstance(self.value_head, NoValue)

    @property
    def actor_critics(self) -> "dict[str, ActorCritic]":
        return {"": self}

    def forward(self, step: Step, memory: Tensor | None, with_critic: bool = True) -> Output:
        """Evaluate the steps, as an update does. Without a critic, or without `with_critic`, the values are 0."""
        inputs = self.inputs(step.obs)
        shape = step.first.shape
        states = (None, None) if memory is None else memory.unbind(1)

        features = self.towers[0](inputs, step.first, states[0])
        actor_features = features.view(*shape, -1)
        distribution = Joint(self._distributions(actor_features, step), step.first)
        if not with_critic:
            zeros = torch.zeros(shape, device=features.device)
            return Output(distribution, zeros, actor_features, {}, zeros[..., None])

        if len(self.towers) > 1:
            features = self.towers[1](inputs, step.first, states[1])
        prediction = self.value_head(features).float().view(*shape, -1)
        signal_values = {name: head(features).view(shape) for name, head in self.signal_heads.items()}
        return Output(distribution, read_value(self.value_head, prediction), actor_features, signal_values, prediction)

    def act(self, step: Step, memory: Tensor | None, noise: Tensors | None = None) -> Acted:
        """Choose actions for [B] steps: sampled if there is `noise`, and otherwise greedy.

        Returns the actions for the env, the next memory, and the extras to record. The critic runs only to update its
        memory, if it has one. Values and log-probabilities come later, from `forward`, so a change to the distribution
        belongs in a head, which both call. One made only here would bias the update.
        """
        if memory is None:
            seen = {name: step.obs[name] for name in self.actor_inputs}
            encoded, next_memory = self.towers[0].encode(self.inputs(seen), step.first, None)
        else:
            (encoded, *_), next_memory = self._remember(step, memory)

        sample = {}
        for name, distribution in self._distributions(self.towers[0].layers(encoded), step).items():
            head = self.heads[name]
            sample[name] = head.greedy(distribution) if noise is None else head.sample(distribution, noise[name])

        extras: dict[str, Tensors | Tensor] = {"sample": sample}
        if memory is not None and self.records_memory:
            extras["memory"] = memory
        return self.to_env(sample), next_memory, extras

    def to_env(self, sample: Tensors) -> Tensors:
        """Map the heads' [N, ...] samples to the env's actions, by path."""
        action: Tensors = {}
        for name, head in self.heads.items():
            if not isinstance(sample[name], Tensor):
                raise BadInput(
                    f"{type(head).__name__} must sample one tensor. Stack its parts, and split them in to_env."
                )
            part = head.to_env(sample[name])
            action |= part if isinstance(part, dict) else {name: part}
        return action

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensors:
        """Draw the noise for `act`: [B] for one call, or [steps, B] for several."""
        return {name: head.noise(shape, generator).to(self.saw_masks.device) for name, head in self.heads.items()}

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        """Return the memory after `step`, which may be a chunk."""
        return self._remember(step, memory)[1]

    def raw_value(self, step: Step, memory: Tensor | None) -> Tensor:
        """Return the value in the env's own reward units."""
        if not self.has_critic:
            raise BadInput("The policy has no critic to give a value, since model.network.value_head is none.")
        return self.value_normalizer.inverse(self(step, memory).value) * self.reward_normalizer.std

    def observe(self, step: Step) -> None:
        """Add a rollout's steps to the running statistics. They take effect at the next `inputs.refresh()`."""
        self.inputs.observe(step.obs, step.active)
        self.saw_masks |= step.action_mask is not None and ~step.action_mask.all()

    def flatten_observation(self, obs: Tensors) -> Tensor:
        """Map raw [L, M, ...] observations to [L, M, observation_size]: scaled as for the networks, or one-hot."""
        return to_vectors(self._observation_choices, self.inputs(obs)).unflatten(0, next(iter(obs.values())).shape[:2])

    def flatten_action(self, sample: Tensors, step: Step) -> Tensor:
        """Map the [L, M, ...] samples drawn at `step` to [L, M, action_size]: the env's actions, or one-hot."""
        if not sample:  # torch cannot concatenate nothing
            return torch.zeros(*step.first.shape, 0, device=self.device)
        action = self.to_env({name: part.flatten(0, 1) for name, part in sample.items()})
        return to_vectors(self._action_choices, action).unflatten(0, step.first.shape)

    def actor_weights(self) -> dict[str, nn.Parameter]:
        """Return the weights that the action distribution depends on, by name."""
        named = self.named_parameters()
        return {name: weight for name, weight in named if name.startswith(("actor.", "action_heads."))}

    def summary(self) -> str:
        network = self.config.network
        stages = self.towers[0].summary()
        if len(self.towers) == 1:
            return f"Network{', shared by actor and critic' * network.shared}: {stages}"
        if network.critic:
            return f"Actor: {stages}. Critic: {self.towers[1].summary()}"
        state = "" if self.spec.state is None else f". The critic also sees {', '.join(self.spec.state)}"
        return f"Network, one each for actor and critic: {stages}{state}"

    def _distributions(self, features: Tensor, step: Step) -> dict[str, Distribution]:
        """Map [..., F] features to each head's distribution, within that head's part of the action mask."""
        masks = {}
        if (mask := step.action_mask) is not None:
            is_one_head_for_all = self.heads.keys() != self._actions.keys()
            masks = (
                {"action": mask}
                if is_one_head_for_all
                else {name: mask[..., place] for name, place in self.masks.slices.items()}
            )
        return {name: head(features, masks.get(name)) for name, head in self.heads.items()}

    def _remember(self, step: Step, memory: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return what each tower would give its body, and the new memory.

        A deployed policy may lack the critic's inputs, or the critic's row of the memory. The critic is then skipped.
        """
        inputs = self.inputs(step.obs)
        encoded = []
        states = []
        for tower, state in zip(self.towers, memory.unbind(1), strict=False):
            after = None
            if all(name in inputs for name in tower.entries):
                features, after = tower.encode(inputs, step.first, state)
                encoded.append(features)
            states.append(state if after is None else after)
        return encoded, torch.stack(states, dim=1)
