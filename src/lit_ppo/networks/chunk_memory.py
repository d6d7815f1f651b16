"""Recomputing a policy's memory over past steps, for a state that is too large to record at every step.

The steps are [T, B], and `memory` is the [B, ...] state from before the first.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo.networks.policy import Policy
from lit_ppo.support.trees import map_tensors
from lit_ppo.types import Step

LONGEST_PIECE = 64  # attention's work grows with the square of the steps that it takes at once


@torch.no_grad()
def memory_at(policy: Policy, step: Step, memory: Tensor, times: Iterable[int]) -> Iterator[Tensor]:
    """Yield the state before each of `times`, which must be sorted. Time T gives the state after the last step."""
    for start, stop in pairwise(chain([0], times)):
        for time in range(start, stop, LONGEST_PIECE):
            piece = slice(time, min(time + LONGEST_PIECE, stop))
            memory = policy.remember(map_tensors(itemgetter(piece), step), memory)
        yield memory


def chunk_memory(policy: Policy, step: Step, memory: Tensor, length: int) -> Tensor:
    """Return the state from before every `length`-th step, [chunks, B, ...]."""
    starts = range(0, len(step.first), length)
    states = memory.new_empty(len(starts), *memory.shape)  # filled in place, since a stack would hold them twice
    for index, state in enumerate(memory_at(policy, step, memory, starts)):
        states[index] = state
    return states


def memory_after(policy: Policy, step: Step, memory: Tensor) -> Tensor:
    return next(memory_at(policy, step, memory, [len(step.first)]))
