"""The module that every format is traced from, with the masks and the normalisers inside."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lit_ppo.envs.spaces.layout import AGENT_ID, Layout
from lit_ppo.envs.spaces.masks import MASK_KEY
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.inputs import Standardized, Stretched
from lit_ppo.types import Step, Tensors

CHECKED_SIZES, CHECKED_STEPS = (1, 5), 20
MEMORY, NEXT_MEMORY, AGENT = "memory", "next_memory", "agent_id"

Run = Callable[
    [Tensors], tuple[Sequence[Tensor], Tensors | None]
]  # gives a graph's outputs, and the noise that it drew


class ExportedActor(nn.Module):
    """One team's actor, from named tensors to named tensors, each [batch, ...].

    One that samples also returns the noise that it drew, so that its actions can be checked.
    """

    def __init__(self, policy: ActorCritic, samples: bool) -> None:
        super().__init__()
        self.policy = deepcopy(policy)
        self.policy.critic = None  # or its weights would be in the file
        del self.policy.towers[1:]
        self.samples = samples
        self.observations = Layout(policy.spec.observation, "obs")
        self.actions = Layout(policy.spec.action, "action")
        self.obs_names = {path: _graph_name(self.observations, path) for path in self.observations.leaves}
        self.output_names = [_graph_name(self.actions, path) for path in self.actions.leaves]
        self.output_names += [NEXT_MEMORY] if policy.memory_shape else []
        self.mask_name = MASK_KEY if policy.saw_masks else None
        entry = (
            self.observations.leaves.get(MASK_KEY) if policy.env_notes.mask_source in (None, "observation") else None
        )
        if entry is not None and entry.shape == (policy.masks.size,):
            self.mask_name = self.obs_names[MASK_KEY]  # the observation holds it already
        self.input_names = list(self.example(1))

    def example(self, batch: int, seed: int = 0) -> Tensors:
        """Return valid inputs, without drawing from any global generator."""
        generator = torch.Generator().manual_seed(seed)
        inputs = {name: self._example_observation(path, batch, generator) for path, name in self.obs_names.items()}
        if self.policy.spec.ids:
            inputs[AGENT] = torch.arange(batch) % self.policy.spec.ids
        if self.mask_name == MASK_KEY:
            inputs[MASK_KEY] = torch.rand(batch, self.policy.masks.size, generator=generator) < 0.7
        if self.policy.memory_shape:
            inputs[MEMORY] = torch.rand(batch, *self.policy.memory_shape[1:], generator=generator)
        return inputs

    def _example_observation(self, path: str, batch: int, generator: torch.Generator) -> Tensor:
        """Draw one entry. A Box follows the running statistics, since uniform draws would all be clipped alike."""
        leaf = deepcopy(self.observations.leaves[path])
        part = self.policy.inputs.entries[path]
        if isinstance(leaf, Box) and leaf.low.dtype.kind == "f" and not isinstance(part, Stretched):
            normal = torch.randn(batch, *leaf.shape, generator=generator)
            scaled = part.normalizer.inverse(normal) if isinstance(part, Standardized) else normal
            drawn = scaled.numpy().clip(leaf.low, leaf.high)
        else:
            leaf.seed(generator.initial_seed())
            drawn = np.array([leaf.sample() for _ in range(batch)])
        return torch.from_numpy(drawn.astype(self.observations.dtypes[path]))

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        step = self._step(inputs)
        memory = inputs[MEMORY][:, None] if MEMORY in inputs else None
        if memory is not None:  # callers start an episode with zeros
            step = step._replace(first=(memory.flatten(1) == 0).all(1))
        noise = self.noise(tensors[0].shape[0])
        action, memory, _ = self.policy.act(step, memory, noise)
        return *self._outputs(action, memory), *(noise or {}).values()

    def noise(self, batch: int) -> Tensors | None:
        with _WithoutGenerator():
            return self.policy.noise((batch,), torch.default_generator) if self.samples else None

    def acts_as(self, run: Run, policy: ActorCritic) -> bool:
        """Play an episode with a graph and with the policy, each with its own memory, as an `Agent` would.

        Tracing can freeze a branch or a size of a user's encoder, so these are other inputs and batch sizes.
        """
        for batch in CHECKED_SIZES:
            memory = policy.blank_memory(batch)
            carried = {} if memory is None else {MEMORY: memory[:, 0].clone()}
            for time in range(CHECKED_STEPS):
                inputs = self.example(batch, seed=1 + time) | carried
                try:
                    found, noise = run(inputs)
                except Exception:  # each runtime has its own error for a size that was frozen
                    return False
                step = self._step(inputs)._replace(first=torch.full((batch,), time == 0))
                action, memory, _ = policy.act(step, memory, noise)
                if not all(map(_agree, found, self._outputs(action, memory))):
                    return False
                carried = {} if memory is None else {MEMORY: found[-1]}
        return True

    def describe(self) -> str:
        inputs = self.example(1)
        outputs = dict(zip(self.output_names, self(list(inputs.values())), strict=False))
        lines = []
        for side, tensors in (("in", inputs), ("out", outputs)):
            for name, tensor in tensors.items():
                shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
                lines.append(f"  {side:4}{name}: {tensor.numpy().dtype} [{shape}]")
        return "\n".join(lines)

    def _step(self, inputs: Tensors) -> Step:
        obs = {path: inputs[name] for path, name in self.obs_names.items()}
        obs |= {AGENT_ID: inputs[AGENT]} if AGENT in inputs else {}
        mask = None if self.mask_name is None else inputs[self.mask_name].bool()
        active = torch.ones(next(iter(inputs.values())).shape[0], dtype=torch.bool)
        return Step(obs, ~active, active, mask)

    def _outputs(self, action: Tensors, memory: Tensor | None) -> list[Tensor]:
        actions = [action[path].to(getattr(torch, str(leaf.dtype))) for path, leaf in self.actions.leaves.items()]
        return actions if memory is None else [*actions, memory[:, 0]]


class _WithoutGenerator(TorchFunctionMode):
    """Drops the `generator` of each draw. A graph has its own, and a draw with one cannot be traced for any size."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Collection[type], args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "generator"})


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return found.shape == wanted.shape and np.allclose(found.numpy(), wanted.numpy(), rtol=1e-3, atol=1e-3)


def _graph_name(layout: Layout, path: str) -> str:
    return f"{layout.root}/{path}" if isinstance(layout.space, Dict | Tuple) else layout.root
