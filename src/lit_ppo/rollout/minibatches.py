"""One shuffled pass over a rollout, in chunks of consecutive steps.

Chunks of 1 are shuffled steps, and chunks as long as the rollout are whole sequences.
"""

import math
from collections.abc import Iterator
from itertools import compress

import torch
from torch import Tensor

from lit_ppo.networks.policy import Policy
from lit_ppo.support.distributed import gather, stack_ranks
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import map_tensors, unstack
from lit_ppo.types import Batch

GATHERED_AT_ONCE = 2**22  # bytes of observations and memory


def minibatches(rollout: Batch, count: int, length: int, generator: torch.Generator) -> Iterator[Batch]:
    """Yield every step of the [T, B] rollout once, in `count` batches of [length, M] whose M differ by at most one.

    A chunk must start where the memory is stored. So for a large memory, `length` is rounded up to a multiple of
    `rollout.memory_every`, and there may then be fewer chunks, and so fewer batches, than `count`.
    """
    length = math.ceil(length / rollout.memory_every) * rollout.memory_every
    flat, indices, active, starts = _chunks(rollout, length, generator)
    # Ranks can differ in their rollouts' lengths and active steps, but must take the same number of gradient steps.
    count = min(count, *gather(indices.shape[1]))
    # Dividing by the ranks' mean count makes DDP's average the true mean.
    counts = [
        active.narrow(1, start, n * width).unflatten(1, (n, width)).sum((0, 2))
        for start, n, width in _blocks(indices.shape[1], count, count)
    ]
    mean_counts = stack_ranks(torch.cat(counts)).float().mean(0)
    # Indexing has a high overhead for each call, so n minibatches are gathered at once, as [n, length, M].
    memory = 0 if flat.memory is None else flat.memory[0].nbytes * indices.shape[1]
    at_once = max(count * GATHERED_AT_ONCE // sum((part.nbytes for part in flat.step.obs.values()), memory), 1)
    for start, n, width in _blocks(indices.shape[1], count, at_once):
        index, is_active, start_of = (
            part.narrow(1, start, n * width).unflatten(1, (n, width)).transpose(0, 1).contiguous()
            for part in (indices, active, starts)
        )
        divisors, mean_counts = mean_counts[:n], mean_counts[n:]
        divisor = torch.where(divisors > 0, divisors, 1.0)[:, None, None]
        batches = unstack(_select(flat, index, is_active, start_of, divisor))
        # A team skips a batch with no active step, since momentum would move its weights even with a zero gradient. A
        # single agent never skips, or an epoch might have no gradient step at all.
        yield from compress(batches, divisors.tolist() if rollout.step.team else [True] * n)


@torch.no_grad()
def current_log_prob(policy: Policy, rollout: Batch, length: int, value_batch_size: int) -> Tensor:
    """Return the [T, B] log-probabilities as minibatches would give them now, and 0 where inactive."""
    flat, *chunks = _chunks(rollout, length, None)
    result = torch.zeros_like(flat.log_prob)
    width = max(value_batch_size // length, 1)
    for index, active, starts in zip(*(part.split(width, dim=1) for part in chunks), strict=True):
        batch = _select(flat, index, active, starts, 1.0)
        result[index[active]] = policy(batch.step, batch.memory).distribution.log_prob(batch.action)[active]
    return result.view_as(rollout.log_prob)


def _chunks(rollout: Batch, length: int, shuffle: torch.Generator | None) -> tuple[Batch, Tensor, Tensor, Tensor]:
    """Flatten the rollout to [T x B], and cut it into chunks.

    Returns the flat rollout, the [length, chunks] indices of the chunks' steps, whether each of those is active, and
    the [1, chunks] indices of the chunks' memory.

    A stream's last chunk is padded with inactive repeats of its last step.
    """
    steps, streams = rollout.loss_weight.shape
    if rollout.memory is not None and len(rollout.memory) != math.ceil(steps / rollout.memory_every):
        raise BadInput(
            f"A rollout of {steps} steps has {len(rollout.memory)} rows of memory, but needs one for every "
            f"{rollout.memory_every} steps. A plug-in that cuts a rollout must cut its memory to match."
        )
    flat, chunks = map_tensors(lambda tensor: tensor.flatten(0, 1), rollout), math.ceil(steps / length) * streams
    order = torch.arange(chunks) if shuffle is None else torch.randperm(chunks, generator=shuffle)
    order = order.to(flat.loss_weight.device)
    if length == 1:  # a fast path, with the same result as below
        return flat, order[None], flat.step.active[order][None], order[None]
    time = order // streams * length + torch.arange(length, device=order.device)[:, None]
    indices = time.clamp(max=steps - 1) * streams + order % streams
    starts = time[:1] // rollout.memory_every * streams + order % streams
    return flat, indices, flat.step.active[indices] & (time < steps), starts


def _blocks(chunks: int, count: int, at_once: int) -> Iterator[tuple[int, int, int]]:
    """Group up to `at_once` minibatches of one width. Yield each group's first chunk, its size, and that width."""
    (width, wider), start = divmod(chunks, count), 0
    for left, size in ((wider, width + 1), (count - wider, width)):
        while n := min(left, at_once):
            yield start, n, size
            start, left = start + n * size, left - n


def _select(flat: Batch, index: Tensor, active: Tensor, starts: Tensor, divisor: Tensor | float) -> Batch:
    """Gather the steps at `index`. It and `active` are [..., L, M], and the memory's `starts` are [..., 1, M]."""
    rows, shape = index.flatten(), index.shape
    rest = flat._replace(step=flat.step._replace(active=None), memory=None, loss_weight=None)  # type: ignore[arg-type]
    batch = map_tensors(lambda tensor: tensor.index_select(0, rows).unflatten(0, shape), rest)
    memory = None if flat.memory is None else flat.memory[starts[..., 0, :]]
    return batch._replace(step=batch.step._replace(active=active), memory=memory, loss_weight=active / divisor)
