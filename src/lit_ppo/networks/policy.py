"""The interface between training and the networks. The defaults suit one actor-critic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.envs.spaces.masks import MaskLayout, MaskSource
from lit_ppo.networks.config import PolicyConfig
from lit_ppo.seams import Plugin
from lit_ppo.support.imports import Choice
from lit_ppo.support.trees import index_tensors, map_tensors
from lit_ppo.support.user_state import packed_attributes, restore_attributes
from lit_ppo.types import Batch, Segment, Step, Tensors

DEFAULT_HORIZON, LONGEST_HORIZON = 10_000, 100_000
ALL_TEAMS = "all"  # in place of a team: the sum over all agents
if TYPE_CHECKING:
    from lit_ppo.networks.actor_critic import ActorCritic

Acted = tuple[Tensors, Tensor | None, dict[str, Any]]  # the env's actions, the next memory, and a tree to record
Act = Callable[[Step, Tensor | None], Acted]
ACTING_METHODS = ("act", "forward", "noise", "sample", "greedy", "to_env", "remember", "step")
REPLACED = "replaced"
LONGEST_PIECE = 64  # attention's work grows with the square of the steps that it takes at once


@dataclass(frozen=True)
class Rules:
    """How a policy acts and is scored. Evaluation, `test`, `tune`, `load_agent` and the exports all go by these.

    They are saved with the policy, so a score means the same everywhere.

    Attributes:
        deterministic: Take the likeliest action rather than a sampled one.
        max_steps: Cut an episode after this many steps.
        opponent: As `evaluation.opponent`.
        team: As `evaluation.team`.
        default_horizon: Without `max_steps`, cut an episode here, unless the env's own time limit is longer.
    """

    deterministic: bool = True
    max_steps: int | None = None
    opponent: str = "random"
    team: str | None = None
    default_horizon: int = DEFAULT_HORIZON

    def horizon(self, time_limit: int | None) -> int:
        return self.max_steps or min(max(self.default_horizon, time_limit or 0), LONGEST_HORIZON)

    def but(self, **changes: bool | int | str | None) -> "Rules":
        """Return the rules with those of the changes that are not None."""
        given: dict[str, Any] = {name: value for name, value in changes.items() if value is not None}
        return replace(self, **given)


class PolicySpec(Protocol):
    """What a policy is built from. For one agent it is a `Spec`, which explains each member."""

    @property
    def env_spec(self) -> Spec: ...
    @property
    def teams(self) -> Mapping[str, list[str]]: ...
    @property
    def streams(self) -> dict[str, tuple[Spec, int]]: ...
    @property
    def is_turn_based(self) -> bool: ...
    def steps_per_stream(self, env_steps: int) -> int: ...
    def agent_returns(self, last_info: Mapping[str, Any]) -> list[float]: ...
    def partial_returns(self, last_info: Mapping[str, Any]) -> dict[str, float]: ...
    def for_env(self, env: Spec) -> "PolicySpec": ...
    def described(self) -> dict[str, object]: ...
    def to_dict(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class EnvNotes:
    """What a policy knows of the env that it was trained on, so that it gets the same when it is scored or deployed."""

    wrapper_states: dict[str, np.ndarray] = field(default_factory=dict)
    wrappers_needed: list[str] = field(default_factory=list)  # the wrappers whose state changes what it sees or does
    is_mask_optional: bool = False  # whether the env gave no action mask at some steps
    hides_text: bool = False  # whether it was trained without the env's text, as all were before format 3
    mask_source: MaskSource | None = None  # whose mask was used, if the env's did not have to agree
    longest_episode: int | None = None  # among recent training episodes; 0 if none ended, None if unknown
    must_sample: bool = False  # whether only the sampled policy is right there
    needs_a_team: str = ""  # if the env's return is no score without `evaluation.team`: why, and what to set


class Policy(nn.Module, ABC):
    """One or several actor-critics that together act in an env."""

    masks: MaskLayout
    memory_shape: tuple[int, ...] | None
    has_large_memory: bool
    needs_env_state = False  # whether a critic sees the env's `state()`

    def __init__(self, spec: PolicySpec, config: PolicyConfig) -> None:
        super().__init__()
        self.spec = spec
        self.config = config
        self.env_notes = EnvNotes()
        self.rules = Rules()
        self._as_built: dict[str, str] = {}

    # Acting

    @abstractmethod
    def act(self, step: Step, memory: Tensor | None, noise: Tensors | None = None) -> Acted:
        """Choose actions for [B] steps: sampled if there is `noise`, and otherwise greedy."""

    @abstractmethod
    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensors:
        """Draw the noise for `act`: [B] for one call, or [steps, B] for several."""

    @abstractmethod
    def remember(self, step: Step, memory: Tensor) -> Tensor:
        """Return the memory after `step`."""

    @abstractmethod
    def raw_value(self, step: Step, memory: Tensor | None) -> Tensor:
        """Return the value in the env's own reward units."""

    @abstractmethod
    def summary(self) -> str:
        """Describe the networks."""

    def blank_memory(self, streams: int) -> Tensor | None:
        return None if self.memory_shape is None else torch.zeros(streams, *self.memory_shape, device=self.device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def records_memory(self) -> bool:
        """Whether `act` records the memory at each step. A large one is computed again where it is needed."""
        return self.memory_shape is not None and not self.has_large_memory

    @torch.no_grad()
    def memory_at(self, step: Step, memory: Tensor, times: Iterable[int]) -> Iterator[Tensor]:
        """Yield the state before each of the sorted `times` of [T, B] steps. `memory` is that from before the first.

        Time T gives the state after the last step.
        """
        for start, stop in pairwise([0, *times]):
            for time in range(start, stop, LONGEST_PIECE):
                piece = slice(time, min(time + LONGEST_PIECE, stop))
                memory = self.remember(index_tensors(step, piece), memory)
            yield memory

    def chunk_memory(self, step: Step, memory: Tensor, length: int) -> Tensor:
        """Return the state from before every `length`-th step, [chunks, B, ...]."""
        starts = range(0, len(step.first), length)
        states = memory.new_empty(len(starts), *memory.shape)  # filled in place, since a stack would hold them twice
        for index, state in enumerate(self.memory_at(step, memory, starts)):
            states[index] = state
        return states

    # Training

    @property
    @abstractmethod
    def actor_critics(self) -> "dict[str, ActorCritic]":
        """Each `ActorCritic`, by the name that its steps carry."""

    @property
    def imitators(self) -> "Mapping[str, Policy]":
        """The policies that each have a self-imitation replay, by the name that their steps carry."""
        return self.actor_critics

    def outer_sources(self, whole_episodes: bool) -> dict[str, Choice]:
        """Return the rollout sources that must wrap all others, by name. They then handle `whole_episodes`."""
        return {}

    def as_trained_on(self, segments: dict[str, Segment]) -> dict[str, Segment]:
        """Return what those sources would first make of the segments that `split` gave."""
        return segments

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

    # What is saved with the weights

    def snapshot(self) -> dict[str, Any]:
        """Return a copy of the weights, and of the attributes of the heads and memories."""
        attributes = {name: packed_attributes(part) for name, part in self.named_modules() if isinstance(part, Plugin)}
        return {"weights": map_tensors(Tensor.cpu, deepcopy(dict(self.state_dict()))), "attributes": attributes}

    def frozen_copy(self, snapshot: dict[str, Any] | None = None) -> "Policy":
        """Return a copy of the policy as it is now, or as it was at the `snapshot`."""
        copy = deepcopy(self).eval().requires_grad_(False)
        if snapshot is not None:
            copy.load_state_dict(snapshot["weights"])
            for name, part in copy.named_modules():
                if isinstance(part, Plugin):
                    restore_attributes(part, snapshot["attributes"].get(name, {}), copy.device)
        return copy

    def note_env(self, notes: EnvNotes) -> None:
        self.env_notes = notes

    def follow(self, rules: Rules) -> None:
        """Act and be scored by these rules from now on."""
        self.rules = rules

    def note_structure(self) -> None:
        """Remember the parts as the config built them."""
        self._as_built = self._structure()

    def changed_parts(self) -> list[str]:
        """Name the parts that the config would not build again as they are now."""
        built, now = self._as_built, self._structure()
        return [name for name in built | now if built.get(name) != now.get(name) or now[name] == REPLACED]

    def _structure(self) -> dict[str, str]:
        """Describe each part that acts by its class, sizes and hooks. Of a critic, only the weights' shapes matter."""
        parts = dict(self.named_modules(prefix="policy"))
        for policy in self.actor_critics.values():
            parts |= {f"the head of {name}": head for name, head in policy.heads.items()}
        structure: dict[str, str] = {}
        for name, part in parts.items():
            if {"critic", "value_head"} & set(name.split(".")):
                structure |= {key: str(weight.shape) for key, weight in part.named_parameters(name, recurse=False)}
            else:
                structure[name] = f"{type(part)} {part.extra_repr()}" if _acts_by_its_class(part) else REPLACED
                structure[f"the hooks of {name}"] = str(_count_hooks(part))
        return structure


def _acts_by_its_class(part: nn.Module) -> bool:
    """Return whether no acting method was put on the instance, or on a class of lit_ppo from elsewhere."""
    if vars(part).keys() & ACTING_METHODS:
        return False
    if not type(part).__module__.startswith("lit_ppo."):
        return True
    methods = [getattr(part, name) for name in ACTING_METHODS if hasattr(type(part), name)]
    return all(method.__module__.startswith(("lit_ppo.", "torch.")) for method in methods)


def _count_hooks(part: nn.Module) -> int:
    """Count the functions that the part keeps in tables."""
    tables = [table for table in vars(part).values() if isinstance(table, dict)]
    return sum(callable(entry) and not isinstance(entry, nn.Module) for table in tables for entry in table.values())
