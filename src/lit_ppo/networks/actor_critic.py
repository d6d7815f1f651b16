"""The actor-critic: everything between a raw observation and an action that the env takes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import Layout, Spec, width_of
from lit_ppo.envs.spaces.masks import MaskLayout
from lit_ppo.networks.config import PolicyConfig, as_critic_keys
from lit_ppo.networks.distributions import Joint
from lit_ppo.networks.encoders import to_vectors
from lit_ppo.networks.heads import build_heads
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.layers import OutputLayer
from lit_ppo.networks.normalizers import ReturnNormalizer
from lit_ppo.networks.policy import Policy
from lit_ppo.networks.tower import Tower, joint_state_shape
from lit_ppo.networks.value_heads import NoValue, asks_for_critic, build_value_head, read_value
from lit_ppo.support.errors import BadInput
from lit_ppo.types import Output, Step, Tensors

VALUE_DECAY = 0.999  # of the statistics of the critic's targets, at each epoch


class ActorCritic(Policy):
    """The networks of one agent, or of several that share them. It holds no episode state.

    Steps are [M], or chunks of [L, M]. `memory` is [M, *memory_shape], from before their first step, and None for a
    network without memory. It is cleared wherever `step.first` is true.
    """

    spec: Spec
    saw_masks: Tensor
    team = ""  # its name, if there are several

    def __init__(self, spec: Spec, config: PolicyConfig) -> None:
        super().__init__(spec, config)
        network, has_actor = config.network, spec.action is not None
        if network.shared and (spec.state is not None or not spec.has_critic):
            raise BadInput(
                "model.network.shared cannot be true when the critic sees more than the actor, as with "
                "data.critic_keys, a simulator's critic group, and any data.multi_agent.method but ippo."
            )
        if not (wants_critic := asks_for_critic(config)):
            _check_needs_no_critic(spec, config)
        has_critic = spec.has_critic and wants_critic
        self._seen, self._actions = spec.leaves, Layout(spec.action, "action").leaves if has_actor else {}
        self._state = set() if spec.state is None else set(Layout(spec.state, "obs").leaves)
        self.actor_inputs = {name: leaf for name, leaf in self._seen.items() if name not in self._state}
        self.inputs = Inputs(self._seen, network.image_layout, config.normalize_observations)
        self.actor = self._tower(for_critic=False) if has_actor else None
        self.critic = self._tower(for_critic=True) if has_critic and not network.shared else None
        self.towers = [tower for tower in (self.actor, self.critic) if tower is not None]
        self.memory_shape = joint_state_shape(self.towers)
        self.has_large_memory = any(tower.memory is not None and tower.memory.is_large for tower in self.towers)
        self.feature_size = self.towers[0].size
        self.observation_size, self.action_size = (sum(map(width_of, s.values())) for s in (self._seen, self._actions))

        self.heads = build_heads(spec.action, self.feature_size, network) if has_actor else {}
        self.action_heads = nn.ModuleList(self.heads.values())
        size = self.towers[-1].size
        self.value_head: nn.Module = build_value_head(config, size) if spec.has_critic else NoValue(size)
        if has_actor:
            self.masks = MaskLayout(spec.action)
        self.register_buffer("saw_masks", torch.tensor(False))  # so that `Agent` can refuse to act without one

        # The critic predicts normalised returns of scaled rewards. These two convert that back to raw units.
        self.value_normalizer = ReturnNormalizer(VALUE_DECAY)
        self.reward_normalizer = ReturnNormalizer()

        # A signal's value starts at 0 and is always normalised, so that the signal's unit does not matter.
        names = config.value_heads if spec.has_critic else []
        self.signal_heads = {name: OutputLayer(self.towers[-1].size, 1, gain=0.0) for name in names}
        self.signal_normalizers = {name: ReturnNormalizer(VALUE_DECAY) for name in names}
        for name in names:
            self.add_module(f"{name}_head", self.signal_heads[name])
            self.add_module(f"{name}_normalizer", self.signal_normalizers[name])

    @property
    def has_critic(self) -> bool:
        return not isinstance(self.value_head, NoValue)

    @property
    def actor_critics(self) -> "dict[str, ActorCritic]":
        return {"": self}

    def forward(self, step: Step, memory: Tensor | None, with_critic: bool = True) -> Output:
        """Evaluate the steps. Log-probabilities are 0 if there is no actor, and values are 0 if there is no critic."""
        inputs, shape = self.inputs(step.obs), step.first.shape
        towers = list(self._with_states(memory))[: None if with_critic else 1]
        outputs = [tower(inputs, step.first, state) for tower, state in towers]
        features = outputs[0].view(*shape, -1)
        distribution = Joint(self._distributions(features, step), step.first)
        if not with_critic:
            prediction = torch.zeros(*shape, 1, device=features.device)
            return Output(distribution, prediction.squeeze(-1), features, {}, prediction)
        prediction = self.value_head(outputs[-1]).float().view(*shape, -1)
        signal_values = {name: head(outputs[-1]).view(shape) for name, head in self.signal_heads.items()}
        return Output(distribution, read_value(self.value_head, prediction), features, signal_values, prediction)

    def act(self, step: Step, memory: Any, noise: Tensors | None = None) -> tuple[Tensors, Any, dict]:
        """Choose actions for [B] steps: sampled if there is `noise`, and otherwise greedy.

        Returns the actions for the env, the next memory, and the extras to record. No value is computed: the critic
        runs only to update its memory, if it has one.
        """
        sample: Tensors = {}
        extras: dict[str, Any] = {"sample": sample}
        actor = self.towers[0]
        if memory is not None:
            extras |= {"memory": memory} if self.records_memory else {}
            features, memory = self._remember(step, memory)
        elif self.heads:
            seen = {name: step.obs[name] for name in step.obs.keys() - self._state} if self._state else step.obs
            features, _ = actor.remember(self.inputs(seen), step.first, None)
        if self.heads:
            for name, distribution in self._distributions(actor.layers(features), step).items():
                head = self.heads[name]
                sample[name] = head.greedy(distribution) if noise is None else head.sample(distribution, noise[name])
        return self.to_env(sample), memory, extras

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
        return {name: head.noise(shape, generator).to(self.device) for name, head in self.heads.items()}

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
        return to_vectors(self._seen, self.inputs(obs)).unflatten(0, next(iter(obs.values())).shape[:2])

    def flatten_action(self, sample: Tensors, step: Step) -> Tensor:
        """Map the [L, M, ...] samples drawn at `step` to [L, M, action_size]: the env's actions, or one-hot."""
        if not sample:
            return torch.zeros(*step.first.shape, 0, device=self.device)
        action = self.to_env({name: part.flatten(0, 1) for name, part in sample.items()})
        return to_vectors(self._actions, action).unflatten(0, step.first.shape)

    def actor_weights(self) -> dict[str, nn.Parameter]:
        """Return the weights that the action distribution depends on, by name."""
        named = self.named_parameters()
        return {name: weight for name, weight in named if name.startswith(("actor.", "action_heads."))}

    def summary(self) -> str:
        network, stages = self.config.network, self.towers[0].summary()
        if self.actor is None or not self.has_critic:
            return f"Network: {stages}"
        if network.critic:
            return f"Actor: {stages}. Critic: {self.towers[1].summary()}"
        state = "" if self.spec.state is None else f". The critic also sees {', '.join(self.spec.state)}"
        whose = "shared by" if network.shared else "one each for"
        return f"Network, {whose} actor and critic: {stages}{state}"

    def _tower(self, for_critic: bool) -> Tower:
        network = self.config.network.of_critic() if for_critic else self.config.network
        try:
            return Tower(self.spec.observation, self.spec.extra_inputs(for_critic), network, self.inputs)
        except BadInput as error:
            overridden = self.config.network.critic if for_critic else None
            raise BadInput(as_critic_keys(str(error), overridden or ())) from error

    def _with_states(self, memory: Tensor | None) -> Iterator[tuple[Tower, Tensor | None]]:
        """Pair the towers with their memory. A deployed policy's memory has only the actor's part."""
        return zip(self.towers, [None] * len(self.towers) if memory is None else memory.unbind(1), strict=False)

    def _distributions(self, features: Tensor, step: Step) -> dict[str, Any]:
        mask, masks = step.action_mask, {}
        if mask is not None and self.heads:
            masks = {name: mask[..., place] for name, place in self.masks.slices.items()}
            masks = masks if self.heads.keys() == self._actions.keys() else {"action": mask}  # one head for all parts
        return {name: head(features, masks.get(name)) for name, head in self.heads.items()}

    def _remember(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first tower's features and the new memory. A critic that lacks its inputs keeps its memory."""
        inputs, has_state = self.inputs(step.obs), all(name in step.obs for name in self._state)
        outputs: list[Any] = [
            tower.remember(inputs, step.first, state) if has_state or tower is self.actor else (None, state)
            for tower, state in self._with_states(memory)
        ]
        return outputs[0][0], torch.stack([state for _, state in outputs], dim=1)


def _check_needs_no_critic(spec: Spec, config: PolicyConfig) -> None:
    needs = {
        "model.network.shared": config.network.shared,
        "model.network.critic": config.network.critic,
        "data.multi_agent.method happo": spec.action is None,
        **{f"The value head for {name!r}, of model.signals or model.lagrangian,": True for name in config.value_heads},
    }
    for setting, is_on in needs.items():
        if is_on:
            raise BadInput(f"{setting} needs a critic, but model.network.value_head is none.")
