"""Warnings about an env, which every env and every step might otherwise repeat."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from lit_ppo.support.distributed import rank

log = logging.getLogger(__name__)
_warned: set[str] = set()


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
