"""One shuffled pass over a rollout, in chunks of consecutive steps.

Chunks of 1 are shuffled steps, and chunks as long as the rollout are whole sequences.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lit_ppo.networks.policy import Policy
from lit_ppo.support.distributed import gather, stack_ranks
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import index_tensors, map_tensors, row_of, unstack
from lit_ppo.types import Batch

GATHERED_AT_ONCE = 2**22  # bytes of observations and memory


class Chunks(NamedTuple):
    """Where C chunks lie in a rollout that is flattened to [T x B]."""

    steps: Tensor  # [L, C]: the index of each step. A stream's last chunk is padded with repeats of its last step
    active: Tensor  # [L, C]: false in that padding too
    memory: Tensor  # [1, C]: the index of the memory from before each chunk


class Stack(NamedTuple):
    """Minibatches of one shape, in order. Each is gathered only when it is needed, so a stack takes little memory."""

    flat: Batch  # the rollout, as [T x B]
    chunks: Chunks  # [n, L, M]
    divisors: Tensor  # [n], of each one's loss
    size: int  # how many of the n to train on

    def minibatch(self, index: Tensor) -> Batch:
        chunks, divisor = map_tensors(lambda part: row_of(part, index), (self.chunks, self.divisors))
        return _select(self.flat, chunks, divisor)

    def minibatches(self, start: int = 0) -> Iterator[Batch]:
        """Yield them from `start` on. Each call of indexing is costly, so several are gathered at once."""
        flat = self.flat
        _, length, width = self.chunks.steps.shape
        step_bytes = sum(part[0].nbytes for part in flat.step.obs.values())
        memory_bytes = 0 if flat.memory is None else flat.memory[0].nbytes
        at_once = max(GATHERED_AT_ONCE // (width * (length * step_bytes + memory_bytes)), 1)
        for first in range(start, self.size, at_once):
            some = slice(first, min(first + at_once, self.size))
            yield from unstack(_select(flat, index_tensors(self.chunks, some), self.divisors[some, None, None]))


def minibatches(rollout: Batch, count: int, length: int, generator: torch.Generator) -> Iterator[Batch]:
    """Yield every step of the [T, B] rollout once, in `count` batches of [length, M] whose M differ by at most one.

    A chunk must start where the memory is stored. So `length` is rounded up to a multiple of `rollout.memory_every`,
    and there may then be fewer chunks, and so fewer batches, than `count`.
    """
    for stack in stacks(rollout, count, length, generator):
        yield from stack.minibatches()


def stacks(rollout: Batch, count: int, length: int, generator: torch.Generator, passes: int = 1) -> list[Stack]:
    """Return those minibatches as a stack for each M. Several `passes` need a `count` that divides the chunks."""
    length = math.ceil(length / rollout.memory_every) * rollout.memory_every
    total = count_chunks(rollout, length)
    order = torch.cat([torch.randperm(total, generator=generator) for _ in range(passes)])
    flat, chunks = _cut(rollout, length, order)
    # Ranks can differ in their rollouts' lengths and active steps, but must take the same number of gradient steps.
    blocks = _deal(chunks, passes * min(count, *gather(total)))
    # Each batch's loss is divided by the ranks' mean number of active steps, which makes DDP's average the true mean.
    active_steps = torch.cat([block.active.sum((1, 2)) for block in blocks])
    divisors = stack_ranks(active_steps).float().mean(0).split([len(block.steps) for block in blocks])
    return [_stack(flat, *pair) for pair in zip(blocks, divisors, strict=True)]


def count_chunks(rollout: Batch, length: int) -> int:
    steps, streams = rollout.loss_weight.shape
    return math.ceil(steps / length) * streams


@torch.no_grad()
def current_log_prob(policy: Policy, rollout: Batch, length: int, value_batch_size: int) -> Tensor:
    """Return the [T, B] log-probabilities as minibatches would give them now, and 0 where inactive."""
    flat, chunks = _cut(rollout, length, torch.arange(count_chunks(rollout, length)))
    result = torch.zeros_like(flat.log_prob)
    width = max(value_batch_size // length, 1)
    for some in map(Chunks, *(part.split(width, dim=1) for part in chunks)):
        batch = _select(flat, some, divisor=1.0)
        log_prob = policy(batch.step, batch.memory).distribution.log_prob(batch.action)
        result[some.steps[some.active]] = log_prob[some.active]
    return result.view_as(rollout.log_prob)


def _cut(rollout: Batch, length: int, order: Tensor) -> tuple[Batch, Chunks]:
    """Return the rollout flattened to [T x B], and its chunks in that order."""
    steps, streams = rollout.loss_weight.shape
    if rollout.memory is not None and len(rollout.memory) != math.ceil(steps / rollout.memory_every):
        raise BadInput(
            f"A rollout of {steps} steps has {len(rollout.memory)} rows of memory, but needs one for every "
            f"{rollout.memory_every} steps. A plug-in that cuts a rollout must cut its memory to match."
        )
    flat = map_tensors(lambda tensor: tensor.flatten(0, 1), rollout)
    order = order.to(flat.loss_weight.device)
    if length == 1:  # a fast path, with the same result as below
        return flat, Chunks(order[None], flat.step.active[order][None], order[None])
    time = order // streams * length + torch.arange(length, device=order.device)[:, None]
    indices = time.clamp(max=steps - 1) * streams + order % streams
    memory = time[:1] // rollout.memory_every * streams + order % streams
    return flat, Chunks(indices, flat.step.active[indices] & (time < steps), memory)


def _deal(chunks: Chunks, count: int) -> list[Chunks]:
    """Deal the chunks into `count` minibatches. Return the wider ones and then the narrower, each as [n, L, M]."""
    narrow, wider = divmod(chunks.steps.shape[1], count)
    blocks = []
    for start, n, width in ((0, wider, narrow + 1), (wider * (narrow + 1), count - wider, narrow)):
        if n:
            parts = (part.narrow(1, start, n * width).unflatten(1, (n, width)) for part in chunks)
            blocks.append(Chunks(*(part.transpose(0, 1).contiguous() for part in parts)))
    return blocks


def _stack(flat: Batch, chunks: Chunks, divisors: Tensor) -> Stack:
    """A team skips a batch with no active step, since momentum would move its weights even with a zero gradient.

    A single agent never skips, or an epoch might have no gradient step at all.
    """
    is_empty = divisors == 0
    divisors = divisors.masked_fill(is_empty, 1.0)
    if not flat.step.team:
        return Stack(flat, chunks, divisors, len(divisors))
    empty_last = is_empty.int().argsort(stable=True)
    return Stack(flat, index_tensors(chunks, empty_last), divisors[empty_last], int((~is_empty).sum()))


def _select(flat: Batch, chunks: Chunks, divisor: Tensor | float) -> Batch:
    """Gather the steps of [..., L, M] chunks."""
    rows = chunks.steps.flatten()
    rest = flat._replace(step=flat.step._replace(active=None), memory=None, loss_weight=None)  # type: ignore[arg-type]
    batch = map_tensors(lambda tensor: tensor.index_select(0, rows).unflatten(0, chunks.steps.shape), rest)
    memory = None if flat.memory is None else flat.memory[chunks.memory[..., 0, :]]
    return batch._replace(
        step=batch.step._replace(active=chunks.active), memory=memory, loss_weight=chunks.active / divisor
    )
