"""Running the networks over a whole segment, without gradients.

Each step's memory was recorded while acting, so steps can go through the network in any grouping. `size` is the most
that go at once. K counts the critic's outputs: the reward's value, and then that of each signal with a value head.
"""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_ppo.core.trees import Tree, map_tensors
from lit_ppo.core.types import Output, Segment, Step


@torch.no_grad()
def evaluate(policy: Any, segment: Segment, size: int) -> tuple[Tensor, Tensor]:
    """Return each sample's log-probability, [T, B], and the critic's outputs, [T, B, K]."""
    steps = (segment.step, segment.extras.get("memory"), segment.sample)
    # Write in place: small results kept between the slices' large activations would fragment the heap.
    results = segment.reward.new_empty(segment.reward.shape), _zeros(policy, segment)
    flat = map_tensors(lambda tensor: tensor.flatten(0, 1), (steps, results))
    for (step, memory, sample), (log_prob, outputs) in _slices(flat, segment.reward.numel(), size):
        output = policy(step, memory)
        log_prob[:], outputs[:] = output.distribution.log_prob(sample), _stacked(output)
    return results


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
        if (memory := segment.extras.get("memory")) is not None:
            steps = map_tensors(itemgetter(truncated), (segment.step, memory))
            memory = torch.cat([policy.remember(*part) for part in _slices(steps, count, size)])
        value[truncated] = value_of(policy, Step(obs, ~active, active), memory, size)
    return value


def denormalize(policy: Any, outputs: Tensor) -> Tensor:
    normalizers = [policy.value_normalizer, *policy.signal_normalizers.values()]
    return torch.stack([own.inverse(part) for own, part in zip(normalizers, outputs.unbind(-1), strict=True)], dim=-1)


def _stacked(output: Output) -> Tensor:
    return torch.stack([output.value, *output.signal_values.values()], dim=-1)


def _zeros(policy: Any, segment: Segment) -> Tensor:
    return segment.reward.new_zeros(*segment.reward.shape, 1 + len(policy.signal_normalizers))


def _slices(tree: Tree, length: int, size: int) -> Iterator[Tree]:
    for start in range(0, length, size):
        yield map_tensors(itemgetter(slice(start, start + size)), tree)
