"""Collectives, and warnings that one rank gives once for all.

Every rank must call the same collectives in the same order. In one process they do nothing.
"""

import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lit_ppo.support.errors import BadInput, TrainingError, one_line

T = TypeVar("T")

PIECE_BYTES = 2**26

log = logging.getLogger(__name__)
_warned: set[str] = set()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def stack_ranks(tensor: Tensor) -> Tensor:
    """All-gather `tensor` as [ranks, ...]. Reducing that gives the same bits on every rank."""
    if world_size() == 1:
        return tensor.unsqueeze(0)
    sent = tensor.to(_wire()).unsqueeze(0).contiguous()  # a compiled graph cannot gather scalars
    parts = [torch.empty_like(sent) for _ in range(world_size())]
    dist.all_gather(parts, sent)
    return torch.cat(parts).to(tensor.device)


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
            _send_to_first(value)
        elif rank() == 0:
            values[source] = _receive(source)
    return values


def _send_to_first(value: object) -> None:
    """Send it in pieces. NCCL sends from the GPU's memory, where a whole replay may not fit."""
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    dist.send(torch.tensor([len(data)], device=_wire()), dst=0)
    for piece in data.split(PIECE_BYTES):
        dist.send(piece.to(_wire()), dst=0)


def _receive(source: int) -> Any:
    size = torch.zeros(1, dtype=torch.long, device=_wire())
    dist.recv(size, src=source)
    data = bytearray(int(size))
    for piece in torch.frombuffer(data, dtype=torch.uint8).split(PIECE_BYTES):
        received = torch.empty_like(piece, device=_wire())
        dist.recv(received, src=source)
        piece.copy_(received)
    return pickle.loads(data)


def _wire() -> str:
    """Return the device whose tensors the backend sends."""
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


@contextmanager
def fail_together() -> Iterator[None]:
    """If the block raises on one rank, raise on all, so that none waits for ever. The block must not gather."""
    if world_size() == 1:
        yield
        return
    error = message = None
    try:
        yield
    except Exception as caught:
        error = caught
        message = str(caught) if isinstance(caught, BadInput | TrainingError) else one_line(caught)
    for source, failure in enumerate(gather(message)):
        if failure is not None:
            raise TrainingError(f"Rank {source}: {failure}") from error


def warn_once(text: str, topic: str = "") -> None:
    """Log the text on rank 0, unless this run has already warned with that text, or on that topic."""
    if (topic or text) not in _warned and rank() == 0:
        log.warning(text)
    _warned.add(topic or text)


def forget_warnings() -> None:
    """Begin a new run."""
    _warned.clear()


@contextmanager
def held_back() -> Iterator[list[str]]:
    """Collect the block's warnings in a list, for the caller to show in its own way."""
    texts: list[str] = []

    def hold(record: logging.LogRecord) -> bool:
        texts.append(record.getMessage())
        return False

    log.addFilter(hold)
    try:
        yield texts
    finally:
        log.removeFilter(hold)
