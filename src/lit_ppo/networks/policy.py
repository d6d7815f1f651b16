"""The interface between training and the networks. The defaults suit one actor-critic; `multiagent/` overrides them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.envs.spaces.masks import MaskLayout, MaskSource
from lit_ppo.networks.config import PolicyConfig
from lit_ppo.networks.rules import Rules
from lit_ppo.types import Batch, Segment, Step, Tensors


class Policy(nn.Module):
    """One or several actor-critics that together act in an env."""

    masks: MaskLayout
    memory_shape: tuple[int, ...] | None
    has_large_memory: bool
    as_built: dict[str, str]  # its structure when it was built, to notice later changes
    wrapper_states: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed) of the env that it was trained on
    wrappers_needed: list[str] = []  # noqa: RUF012 (likewise) those of them that change what it sees or does
    is_mask_optional = False  # whether that env gave no action mask at some steps
    hides_text = False  # whether it was trained without that env's text, as all were before format 3
    mask_source: MaskSource | None = None  # whose mask was used, if that env's did not have to agree
    rules = Rules()
    longest_episode: int | None = None  # among recent training episodes; 0 if none ended, None if unknown
    act: Callable[..., tuple[Tensors, Any, dict]]
    noise: Callable[[tuple[int, ...], torch.Generator], Any]
    remember: Callable[[Step, Tensor], Tensor]
    raw_value: Callable[[Step, Tensor | None], Tensor]
    summary: Callable[[], str]

    def __init__(self, spec: Any, config: PolicyConfig) -> None:
        super().__init__()
        self.spec, self.config = spec, config

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def actor_critics(self) -> dict[str, Any]:
        """Each `ActorCritic`, by the name that its steps carry."""
        return {"": self}

    @property
    def records_memory(self) -> bool:
        """Whether `act` records the memory at each step. A large one is computed again where it is needed."""
        return self.memory_shape is not None and not self.has_large_memory

    @property
    def imitators(self) -> dict[str, Any]:
        """The policies that each have a self-imitation replay, by the name that their steps carry."""
        return self.actor_critics

    def blank_memory(self, streams: int) -> Tensor | None:
        return None if self.memory_shape is None else torch.zeros(streams, *self.memory_shape, device=self.device)

    def split(self, segments: dict[str, Segment]) -> dict[str, Segment]:
        """Add a segment for each team, taken from the env's segment, whose key is ""."""
        return segments

    def join(self, columns: Tensors) -> Tensor:
        """Join the actor-critics' [T, B] tensors into one, for the extras of the env's segment."""
        return columns[""]

    def share_advantages(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        """Give the actors that have no critic of their own their advantages."""
        return rollouts

    def in_turn(
        self, rollouts: dict[str, Batch], log_prob: Callable[[Batch], Tensor], generator: torch.Generator | None
    ) -> Iterator[Batch]:
        """Yield the rollouts in the order of their updates. Train on each before asking for the next."""
        return iter(rollouts.values())
