"""Assembling steps into finished episodes, however many rollouts those span."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_ppo.support.trees import concat, map_tensors


class EpisodeAssembler:
    """Holds each stream's steps until its episode ends.

    Args:
        longest: If set, only this many of the latest steps of an unfinished episode are held.
        held: The [N] `steps` that it holds, in the order in which they were taken, and the `stream` of each.
    """

    def __init__(self, longest: int | None = None, held: dict[str, Any] | None = None) -> None:
        self.longest = longest
        self.held = held

    def add(self, steps: dict[str, Any], active: Tensor, ended: Tensor) -> dict[str, Any]:
        """Add a tree of [T, B, ...] tensors, and return the active steps of the episodes that ended, as [N, ...].

        The episodes come one after another, in the order in which they ended.
        """
        stream = torch.arange(active.shape[1], device=active.device).expand_as(active)
        rows = concat([self.held, map_tensors(itemgetter(active), {"steps": steps, "stream": stream})])
        stream = rows["stream"].cpu()
        ended = ended[active].cpu()
        end = _ends(stream, torch.cat([ended.new_zeros(len(stream) - len(ended)), ended]))
        end, order = end.sort(stable=True)
        finished, unfinished = order[end < len(end)], order[end == len(end)]
        if self.longest is not None and len(unfinished) > self.longest:
            unfinished = unfinished[_steps_after(stream[unfinished]) < self.longest]
        self.held = map_tensors(itemgetter(unfinished), rows)
        return map_tensors(itemgetter(finished), rows["steps"])


def _ends(stream: Tensor, ended: Tensor) -> Tensor:
    """Return for each of N rows the row at which its episode ends, or N if it does not end."""
    size = len(stream)
    stream, rows = stream.sort(stable=True)
    # The offset keeps the running minimum from crossing from one stream into another.
    offset = stream * (size + 1)
    next_end = (offset + torch.where(ended[rows], rows, size)).flip(0).cummin(0).values.flip(0) - offset
    return next_end[rows.argsort()]


def _steps_after(stream: Tensor) -> Tensor:
    """Count for each row the later rows of the same stream."""
    stream, rows = stream.sort(stable=True)
    return (torch.searchsorted(stream, stream, right=True) - 1 - torch.arange(len(stream)))[rows.argsort()]
