"""One shuffled pass over a rollout, in chunks of consecutive steps.

Chunks of 1 are shuffled steps, and chunks as long as the rollout are whole sequences.
"""

import math
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from lit_ppo.networks.policy import Policy
from lit_ppo.support.distributed import gather, stack_ranks
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import map_tensors, unstack
from lit_ppo.types import Batch

GATHERED_AT_ONCE = 2**22  # bytes of observations and memory


class Chunks(NamedTuple):
    """Where C chunks lie in a rollout that is flattened to [T x B]."""

    steps: Tensor  # [L, C]: the index of each step. A stream's last chunk is padded with repeats of its last step
    active: Tensor  # [L, C]: false in that padding too
    memory: Tensor  # [1, C]: the index of the memory from before each chunk


def minibatches(rollout: Batch, count: int, length: int, generator: torch.Generator) -> Iterator[Batch]:
    """Yield every step of the [T, B] rollout once, in `count` batches of [length, M] whose M differ by at most one.

    A chunk must start where the memory is stored. So `length` is rounded up to a multiple of `rollout.memory_every`,
    and there may then be fewer chunks, and so fewer batches, than `count`.
    """
    length = math.ceil(length / rollout.memory_every) * rollout.memory_every
    flat, chunks = _cut(rollout, length, shuffle=generator)
    # Ranks can differ in their rollouts' lengths and active steps, but must take the same number of gradient steps.
    count = min(count, *gather(chunks.steps.shape[1]))
    # Each batch's loss is divided by the ranks' mean number of active steps, which makes DDP's average the true mean.
    active_steps = torch.cat([block.active.sum((1, 2)) for block in _in_blocks(chunks, count, at_once=count)])
    divisors = stack_ranks(active_steps).float().mean(0)
    # A team skips a batch with no active step, since momentum would move its weights even with a zero gradient. A
    # single agent never skips, or an epoch might have no gradient step at all.
    is_used = divisors.tolist() if rollout.step.team else [True] * count
    yield from compress(_gathered(flat, chunks, divisors.where(divisors > 0, 1.0)), is_used)


@torch.no_grad()
def current_log_prob(policy: Policy, rollout: Batch, length: int, value_batch_size: int) -> Tensor:
    """Return the [T, B] log-probabilities as minibatches would give them now, and 0 where inactive."""
    flat, chunks = _cut(rollout, length, shuffle=None)
    result = torch.zeros_like(flat.log_prob)
    width = max(value_batch_size // length, 1)
    for some in map(Chunks, *(part.split(width, dim=1) for part in chunks)):
        batch = _select(flat, some, divisor=1.0)
        log_prob = policy(batch.step, batch.memory).distribution.log_prob(batch.action)
        result[some.steps[some.active]] = log_prob[some.active]
    return result.view_as(rollout.log_prob)


def _cut(rollout: Batch, length: int, shuffle: torch.Generator | None) -> tuple[Batch, Chunks]:
    """Return the rollout flattened to [T x B], and its chunks."""
    steps, streams = rollout.loss_weight.shape
    if rollout.memory is not None and len(rollout.memory) != math.ceil(steps / rollout.memory_every):
        raise BadInput(
            f"A rollout of {steps} steps has {len(rollout.memory)} rows of memory, but needs one for every "
            f"{rollout.memory_every} steps. A plug-in that cuts a rollout must cut its memory to match."
        )
    flat = map_tensors(lambda tensor: tensor.flatten(0, 1), rollout)
    count = math.ceil(steps / length) * streams
    order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
    order = order.to(flat.loss_weight.device)
    if length == 1:  # a fast path, with the same result as below
        return flat, Chunks(order[None], flat.step.active[order][None], order[None])
    time = order // streams * length + torch.arange(length, device=order.device)[:, None]
    indices = time.clamp(max=steps - 1) * streams + order % streams
    memory = time[:1] // rollout.memory_every * streams + order % streams
    return flat, Chunks(indices, flat.step.active[indices] & (time < steps), memory)


def _gathered(flat: Batch, chunks: Chunks, divisors: Tensor) -> Iterator[Batch]:
    """Yield a minibatch for each divisor. Each call of indexing is costly, so several are gathered at once."""
    memory_bytes = 0 if flat.memory is None else flat.memory[0].nbytes * chunks.steps.shape[1]
    size = memory_bytes + sum(part.nbytes for part in flat.step.obs.values())
    for block in _in_blocks(chunks, len(divisors), at_once=max(len(divisors) * GATHERED_AT_ONCE // size, 1)):
        yield from unstack(_select(flat, block, divisors[: len(block.steps), None, None]))
        divisors = divisors[len(block.steps) :]


def _in_blocks(chunks: Chunks, count: int, at_once: int) -> Iterator[Chunks]:
    """Deal the chunks into `count` minibatches, and yield n of one width at a time, as [n, L, M], with n <= at_once."""
    narrow, wider = divmod(chunks.steps.shape[1], count)
    start = 0
    for left, width in ((wider, narrow + 1), (count - wider, narrow)):
        while n := min(left, at_once):
            parts = (part.narrow(1, start, n * width).unflatten(1, (n, width)) for part in chunks)
            yield Chunks(*(part.transpose(0, 1).contiguous() for part in parts))
            start += n * width
            left -= n


def _select(flat: Batch, chunks: Chunks, divisor: Tensor | float) -> Batch:
    """Gather the steps of [..., L, M] chunks."""
    rows = chunks.steps.flatten()
    rest = flat._replace(step=flat.step._replace(active=None), memory=None, loss_weight=None)  # type: ignore[arg-type]
    batch = map_tensors(lambda tensor: tensor.index_select(0, rows).unflatten(0, chunks.steps.shape), rest)
    memory = None if flat.memory is None else flat.memory[chunks.memory[..., 0, :]]
    return batch._replace(
        step=batch.step._replace(active=chunks.active), memory=memory, loss_weight=chunks.active / divisor
    )
