"""Collectives. Every rank must make the same calls in the same order. In one process they do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lit_ppo.support.errors import BadInput, TrainingError, one_line

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def stack_ranks(tensor: Tensor) -> Tensor:
    """All-gather `tensor` as [ranks, ...]. Reducing that gives the same bits on every rank."""
    if world_size() == 1:
        return tensor.unsqueeze(0)
    sent = tensor.to("cuda" if dist.get_backend() == "nccl" else "cpu").contiguous()
    parts = [torch.empty_like(sent) for _ in range(world_size())]
    dist.all_gather(parts, sent)
    return torch.stack(parts).to(tensor.device)


def gather(value: T) -> list[T]:
    """All-gather `value`, which must pickle."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_on_first(value: T) -> list[T | None]:
    """Gather a value that is too large to all-gather on rank 0. On other ranks the list has only their own value."""
    values: list[Any] = [value if source == rank() else None for source in range(world_size())]
    for source in range(1, world_size()):
        if rank() == source:
            dist.send_object_list([value], dst=0)
        elif rank() == 0:
            dist.recv_object_list(received := [None], src=source)
            values[source] = received[0]
    return values


@contextmanager
def fail_together() -> Iterator[None]:
    """If the block raises on one rank, raise on all, so that none waits for ever. The block must not gather."""
    if world_size() == 1:
        yield
        return
    error, message = None, None
    try:
        yield
    except Exception as caught:
        error = caught
        message = str(caught) if isinstance(caught, BadInput | TrainingError) else one_line(caught)
    for source, failure in enumerate(gather(message)):
        if failure is not None:
            raise TrainingError(f"Rank {source}: {failure}") from error
