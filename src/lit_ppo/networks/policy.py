"""The interface between training and the networks. The defaults suit one actor-critic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ppo.envs.spaces.masks import MaskLayout, MaskSource
from lit_ppo.networks.config import PolicyConfig
from lit_ppo.networks.rules import Rules
from lit_ppo.types import Batch, Segment, Step, Tensors


@dataclass(frozen=True)
class EnvNotes:
    """What a policy knows of the env that it was trained on, so that it gets the same when it is scored or deployed."""

    wrapper_states: dict[str, np.ndarray] = field(default_factory=dict)
    wrappers_needed: list[str] = field(default_factory=list)  # the wrappers whose state changes what it sees or does
    is_mask_optional: bool = False  # whether the env gave no action mask at some steps
    hides_text: bool = False  # whether it was trained without the env's text, as all were before format 3
    mask_source: MaskSource | None = None  # whose mask was used, if the env's did not have to agree
    longest_episode: int | None = None  # among recent training episodes; 0 if none ended, None if unknown


class Policy(nn.Module):
    """One or several actor-critics that together act in an env."""

    masks: MaskLayout
    memory_shape: tuple[int, ...] | None
    has_large_memory: bool
    as_built: dict[str, str]  # its structure when it was built, to notice later changes
    env_notes = EnvNotes()
    rules = Rules()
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

    def note_env(self, notes: EnvNotes) -> None:
        self.env_notes = notes

    def follow(self, rules: Rules) -> None:
        """Act and be scored by these rules from now on."""
        self.rules = rules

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
