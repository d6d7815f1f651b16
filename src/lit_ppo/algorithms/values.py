"""Running the networks over a whole segment, without gradients.

Steps are evaluated independently if their memory was recorded while acting, and otherwise in chunks. At most `size`
steps go through the network at once. K is the number of the critic's outputs: one for the env's reward, and one for
each reward signal with a value head.
"""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_ppo.networks.chunk_memory import chunk_memory, memory_at
from lit_ppo.support.trees import Tree, map_tensors
from lit_ppo.types import Output, Segment, Step


@torch.no_grad()
def evaluate(policy: Any, segment: Segment, size: int, length: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each sample's log-probability, [T, B], the critic's outputs, [T, B, K], and the memory to train from.

    The memory is each step's if that was recorded, and otherwise the state from before each chunk of `length` steps.
    """
    # Write in place: small results kept between the slices' large activations would fragment the heap.
    results = segment.reward.new_empty(segment.reward.shape), _zeros(policy, segment)
    memory, columns = segment.extras.get("memory"), (segment.step, segment.sample, results)
    if is_recorded(segment):
        flat = map_tensors(lambda tensor: tensor.flatten(0, 1), (columns, memory))
        pieces = _slices(flat, segment.reward.numel(), size)
    else:
        memory = chunk_memory(policy, segment.step, segment.start_memory, length)
        pieces = _chunks(columns, memory, length, max(size // length, 1))
    for (step, sample, (log_prob, outputs)), state in pieces:
        output = policy(step, state)
        log_prob[:], outputs[:] = output.distribution.log_prob(sample), _stacked(output)
    return *results, memory


@torch.no_grad()
def value_of(policy: Any, step: Step, memory: Tensor | None, size: int) -> Tensor:
    """Return the values of [N] steps, as [N, K] in the units of the rewards that are trained on."""
    outputs = [_stacked(policy(*piece)) for piece in _slices((step, memory), len(step.first), size)]
    return denormalize(policy, torch.cat(outputs))


@torch.no_grad()
def truncation_bootstrap_value(policy: Any, segment: Segment, size: int) -> Tensor:
    """Return [T, B, K]: the value of the final observation where an episode was truncated, and 0 elsewhere."""
    value, truncated = _zeros(policy, segment), segment.truncated & ~segment.terminated
    if count := int(truncated.sum()):
        obs, active = map_tensors(itemgetter(truncated[segment.ended]), segment.ended_obs), truncated[truncated]
        if not is_recorded(segment):
            memory = _recompute_after(policy, segment, truncated)
        elif (memory := segment.extras.get("memory")) is not None:
            steps = map_tensors(itemgetter(truncated), (segment.step, memory))
            memory = torch.cat([policy.remember(*part) for part in _slices(steps, count, size)])
        value[truncated] = value_of(policy, Step(obs, ~active, active), memory, size)
    return value


def is_recorded(segment: Segment) -> bool:
    """Return whether the segment has each step's memory, or needs none."""
    return "memory" in segment.extras or segment.start_memory is None


def denormalize(policy: Any, outputs: Tensor) -> Tensor:
    normalizers = [policy.value_normalizer, *policy.signal_normalizers.values()]
    return torch.stack([own.inverse(part) for own, part in zip(normalizers, outputs.unbind(-1), strict=True)], dim=-1)


def _recompute_after(policy: Any, segment: Segment, where: Tensor) -> Any:
    """Return the memory after the steps at which `where` is true, in the order of `where.nonzero()`."""
    times = where.any(1).nonzero()[:, 0].tolist()
    states = memory_at(policy, segment.step, segment.start_memory, [time + 1 for time in times])
    return torch.cat([state[where[time]] for time, state in zip(times, states, strict=True)])


def _chunks(columns: Any, memory: Tensor, length: int, width: int) -> Iterator[tuple[Any, Any]]:
    """Yield views of up to [length, width] steps, each with its memory."""
    for index, states in enumerate(memory):
        for start in range(0, len(states), width):
            time, streams = slice(index * length, (index + 1) * length), slice(start, start + width)
            yield map_tensors(itemgetter((time, streams)), columns), states[streams]


def _stacked(output: Output) -> Tensor:
    return torch.stack([output.value, *output.signal_values.values()], dim=-1)


def _zeros(policy: Any, segment: Segment) -> Tensor:
    return segment.reward.new_zeros(*segment.reward.shape, 1 + len(policy.signal_normalizers))


def _slices(tree: Tree, length: int, size: int) -> Iterator[Tree]:
    for start in range(0, length, size):
        yield map_tensors(itemgetter(slice(start, start + size)), tree)
