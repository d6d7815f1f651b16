"""What one row of a self-imitation replay holds: a step, or a chunk of steps if the memory's state is large."""

from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo import Step
from lit_ppo.features.imitation.buffer import Columns
from lit_ppo.toolkit import Policy, as_tensors, map_tensors, memory_at


class StepRows:
    """A row is one step, with the memory that was recorded before it."""

    length = 1

    def cut(self, steps: Columns, ended: Tensor, policy: Policy, team: str) -> Columns:
        """Turn the [N] steps of finished episodes into rows."""
        return steps

    def time_first(self, rows: Columns) -> Columns:
        """Turn M rows into [L, M] steps, which say if they are `active`, and their [M, ...] memory."""
        steps = map_tensors(itemgetter(None), rows | {"active": torch.ones_like(rows["first"])})
        return steps | {"memory": rows["memory"]}

    def count_steps(self, rows: Columns) -> int:
        return len(rows.get("first", ()))


class ChunkRows(StepRows):
    """A row is up to `length` consecutive steps, with the memory before the first (R2D2, Kapturowski et al. 2019).

    Args:
        by_episode: Whether each episode starts a row. Otherwise they lie end to end, which needs less padding.
    """

    def __init__(self, length: int, by_episode: bool) -> None:
        self.length = length
        self.by_episode = by_episode

    def cut(self, steps: Columns, ended: Tensor, policy: Policy, team: str) -> Columns:
        # A long episode's first steps may have been dropped, so mark the starts again, or its memory would not reset.
        first = torch.cat([ended.new_ones(1), ended[:-1]])
        time = torch.arange(len(ended))
        steps = steps | {"first": first}
        counted_from = (time * first).cummax(0).values if self.by_episode else 0
        starts = time[(time - counted_from) % self.length == 0]
        stops = torch.cat([starts[1:], time[-1:] + 1])[:, None]
        index = starts[:, None] + torch.arange(self.length)
        rows = map_tensors(itemgetter(index.minimum(stops - 1)), steps)
        active = index < stops
        memory = _memory_before(policy, Step(steps["obs"], first, torch.ones_like(first), None, team), starts)
        return rows | {"memory": memory, "active": active, "score": rows["score"].where(active, -torch.inf)}

    def time_first(self, rows: Columns) -> Columns:
        steps = map_tensors(lambda part: part.transpose(0, 1).contiguous(), rows | {"memory": None})
        return steps | {"memory": rows["memory"]}

    def count_steps(self, rows: Columns) -> int:
        return int(rows["active"].sum()) if rows else 0


def _memory_before(policy: Policy, step: Step, starts: Tensor) -> Tensor:
    """Return the state before some of the [N] steps. An episode's first step needs none, and gets zeros."""
    start = policy.blank_memory(1)
    assert start is not None
    memory = torch.zeros(len(starts), *start.shape[1:])
    later = (~step.first[starts]).nonzero()[:, 0].tolist()
    stream = as_tensors(map_tensors(lambda part: part[:, None], step), policy.device)
    states = memory_at(policy, stream, start, starts[later].tolist())
    for row, state in zip(later, states, strict=True):
        memory[row] = state[0].cpu()
    return memory
