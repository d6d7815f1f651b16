"""Warnings about an env, which every env and every step might otherwise repeat."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from lit_ppo.support.distributed import rank

log = logging.getLogger(__name__)


@cache
def warn_once(text: str) -> None:
    """Log the text on rank 0, unless this run already has. Each run starts with `warn_once.cache_clear()`."""
    if rank() == 0:
        log.warning(text)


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
