"""The policy: everything between a raw observation and an action that the env takes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_ppo.batch import Step, Tensors
from lit_ppo.errors import BadInput
from lit_ppo.masks import MaskLayout
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.distributions import Joint, NoAction
from lit_ppo.networks.heads import head_for
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.layers import OutputLayer
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.networks.tower import Tower
from lit_ppo.spaces import Layout, Spec


class Output(NamedTuple):
    """What a policy makes of [...] steps. Values are [...], in the critic's units."""

    distribution: Joint  # with `log_prob(action)` and `entropy()`, both [...]
    value: Tensor
    cost_value: Tensor | None = None  # under a cost limit


class ActorCritic(nn.Module):
    """Holds no episode state.

    Steps are [M], or chunks of [L, M]. `memory` is [M, *memory_shape], from before their first step, and None for a
    network without memory. It is cleared wherever `step.first` is true.
    """

    saw_masks: Tensor

    def __init__(
        self,
        spec: Spec,
        network: NetworkConfig,
        normalize_observations: bool,
        normalize_values: bool,
        cost_critic: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.network, self.cost_critic = spec, network, cost_critic
        self.normalize_observations, self.normalize_values = normalize_observations, normalize_values

        has_actor = spec.action is not None
        if network.shared and (spec.state is not None or not spec.has_critic):
            raise BadInput(
                "model.network.shared cannot be true when the critic sees more than the actor, as with "
                "data.critic_keys, and with any data.multi_agent.method but ippo."
            )
        self.inputs = Inputs(spec.leaves, network.image_layout, normalize_observations)
        self.actor = self._tower(for_critic=False) if has_actor else None
        self.critic = self._tower(for_critic=True) if spec.has_critic and not network.shared else None
        self.towers = [tower for tower in (self.actor, self.critic) if tower is not None]
        memory, size = self.towers[0].memory, self.towers[0].size
        self.memory_shape = None if memory is None else (len(self.towers), *memory.state_shape)
        self._state = set() if spec.state is None else set(Layout(spec.state, "obs").leaves)

        leaves = Layout(spec.action, "action").leaves if has_actor else {}
        self.heads = {name: head_for(name, leaf, size, network.log_std_init) for name, leaf in leaves.items()}
        self.action_heads = nn.ModuleList(self.heads.values())
        self.value_head = OutputLayer(self.towers[-1].size, 1, gain=1.0) if spec.has_critic else None
        if has_actor:
            self.masks = MaskLayout(spec.action)
        self.register_buffer("saw_masks", torch.tensor(False))  # so that `Agent` can warn when it is given none

        # The critic's output is in normalised returns of scaled rewards. These two lead back to raw rewards.
        self.value_normalizer = Normalizer(min_var=0.01, decay=0.999)
        self.reward_normalizer = Normalizer()

        self.cost_head = None
        if cost_critic and spec.has_critic:
            # It starts at 0 and is always normalised, so that the cost's unit does not matter.
            self.cost_head = OutputLayer(self.towers[-1].size, 1, gain=0.0)
            self.cost_normalizer = Normalizer(min_var=1e-12, decay=0.999)

    @property
    def device(self) -> torch.device:
        return self.saw_masks.device

    def forward(self, step: Step, memory: Tensor | None, with_critic: bool = True) -> Output:
        """Without an actor or a critic, that one gives zeros."""
        inputs, shape = self.inputs(step.obs), step.first.shape
        towers = list(self._with_states(memory))[: None if with_critic else 1]
        features = [tower(inputs, step.first, state)[0] for tower, state in towers]
        if self.value_head is None or not with_critic:
            values = [torch.zeros(shape, device=self.device)]
        else:
            values = [head(features[-1]).view(shape) for head in (self.value_head, self.cost_head) if head is not None]
        if self.actor is None:
            return Output(NoAction(torch.zeros_like(values[0])), *values)
        return Output(self._distribution(features[0].view(*shape, -1), step), *values)

    def drop_critic(self) -> "ActorCritic":
        """Drops it, and its part of the memory, for good."""
        self.towers, self.critic, self.value_head, self.cost_head = self.towers[:1], None, None, None
        self.memory_shape = self.memory_shape and (1, *self.memory_shape[1:])
        return self

    def actor_weights(self) -> dict[str, nn.Parameter]:
        """Those that the action distribution depends on, by name."""
        return {
            name: weight for name, weight in self.named_parameters() if name.startswith(("actor.", "action_heads."))
        }

    def act(self, step: Step, memory: Any, noise: Tensors | None = None) -> tuple[Tensors, Any, dict]:
        """The roller's policy, for [B] steps: greedy, or sampled with `noise`. The critic only keeps its memory up.

        Training calls this once a rollout and repeats its torch calls (`speed/`), so draw and count with tensors.
        """
        extras: dict[str, Any] = {"sample": {}}
        if self.memory_shape is not None:
            extras["memory"] = memory
            features, memory = self._remember(step, memory)
        elif self.actor is not None:
            seen = {name: part for name, part in step.obs.items() if name not in self._state}
            features, _ = self.actor.remember(self.inputs(seen), step.first, None)
        if self.actor is not None:
            distribution = self._distribution(self.actor.layers(features), step)
            extras["sample"] = distribution.sample(noise)
        return {name: head.to_env(extras["sample"][name]) for name, head in self.heads.items()}, memory, extras

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        """The memory after `step`."""
        return self._remember(step, memory)[1]

    def blank_memory(self, streams: int) -> Tensor | None:
        return None if self.memory_shape is None else torch.zeros(streams, *self.memory_shape, device=self.device)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensors:
        """For `act`: [B], or [steps, B] for several calls."""
        return {name: head.noise(shape, generator).to(self.device) for name, head in self.heads.items()}

    def raw_value(self, step: Step, memory: Tensor | None) -> Tensor:
        """The value in the env's own reward units."""
        return self.value_normalizer.inverse(self(step, memory).value) * self.reward_normalizer.std

    def _with_states(self, memory: Tensor | None) -> Iterator[tuple[Tower, Tensor | None]]:
        return zip(self.towers, [None] * len(self.towers) if memory is None else memory.unbind(1), strict=True)

    def _distribution(self, features: Tensor, step: Step) -> Joint:
        mask = step.action_mask
        masks = {} if mask is None else {name: mask[..., place] for name, place in self.masks.slices.items()}
        return Joint({name: head(features, masks.get(name)) for name, head in self.heads.items()})

    def _tower(self, for_critic: bool) -> Tower:
        return Tower(self.spec.observation, self.spec.further(for_critic), self.network, self.inputs)

    def _remember(self, step: Step, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The first tower's features, and the new memory. A deployed policy may get no state; its critic then rests."""
        inputs, has_state = self.inputs(step.obs), self._state <= step.obs.keys()
        outputs: list[Any] = [
            tower.remember(inputs, step.first, state) if has_state or tower is self.actor else (None, state)
            for tower, state in self._with_states(memory)
        ]
        return outputs[0][0], torch.stack([state for _, state in outputs], dim=1)

    def summary(self) -> str:
        network = self.network
        memory = [f"{network.memory.upper()} {[network.memory_size] * network.memory_layers}"] if network.memory else []
        stages = [self.towers[0].summary(), *memory, *[f"MLP {network.hidden_sizes}"] * bool(network.hidden_sizes)]
        if self.actor is None or not self.spec.has_critic:
            return f"Network: {' -> '.join(stages)}"
        state = "" if self.spec.state is None else f". The critic also sees {', '.join(self.spec.state)}"
        whose = "shared by" if network.shared else "one each for"
        return f"Network, {whose} actor and critic: {' -> '.join(stages)}{state}"
