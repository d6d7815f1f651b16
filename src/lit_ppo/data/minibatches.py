"""One shuffled pass over a rollout."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lit_ppo.batch import Batch, map_tensors
from lit_ppo.distributed import stack_ranks


def minibatches(rollout: Batch, count: int, generator: torch.Generator) -> Iterator[Batch]:
    """Every step of the [T, B] rollout once, in `count` batches of [1, M] whose sizes differ by at most one."""
    flat = map_tensors(lambda tensor: tensor.flatten(0, 1).unsqueeze(0), rollout)
    active = flat.step.active[0]
    indices = torch.randperm(len(active), generator=generator).to(active.device).tensor_split(count)

    # Ranks can differ in their active steps. Dividing by the ranks' mean count makes DDP's average the true mean.
    active_steps = torch.stack([active[index].sum() for index in indices])
    divisors = stack_ranks(active_steps).float().mean(0).clamp(min=1e-9)
    for index, divisor in zip(indices, divisors, strict=True):
        batch = _select(flat, index)
        yield batch._replace(share=batch.share / divisor)


def _select(flat: Batch, index: Tensor) -> Batch:
    return map_tensors(lambda tensor: tensor.index_select(1, index), flat)
