"""What one row of a self-imitation replay holds: a step, or a chunk of steps if the memory's state is large."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_ppo.core.trees import as_tensors, map_tensors
from lit_ppo.core.types import Step
from lit_ppo.networks.chunk_memory import chunk_memory
from lit_ppo.replay.buffer import Columns


class StepRows:
    """A row is one step, with the memory that was recorded before it."""

    length = 1

    def cut(self, steps: Columns, ended: Tensor, policy: Any, team: str) -> Columns:
        """Turn the [N] steps of finished episodes into rows."""
        return steps

    def time_first(self, rows: Columns) -> Columns:
        """Turn M rows into [L, M] steps, which say if they are `active`, and their [M, ...] memory."""
        steps = map_tensors(itemgetter(None), rows | {"active": torch.ones_like(rows["first"])})
        return steps | {"memory": rows["memory"]}

    def count_steps(self, rows: Columns) -> int:
        return len(rows.get("first", ()))


class ChunkRows(StepRows):
    """A row is `length` steps of episodes that lie end to end, with the memory before the first (as in R2D2)."""

    def __init__(self, length: int) -> None:
        self.length = length

    def cut(self, steps: Columns, ended: Tensor, policy: Any, team: str) -> Columns:
        # An episode's first steps may not have been kept, and it must not go on from another's memory.
        steps = steps | {"first": torch.cat([ended.new_ones(1), ended[:-1]]), "memory": None}
        step = Step(steps["obs"], steps["first"], torch.ones_like(ended), None, team)
        step = as_tensors(map_tensors(lambda part: part[:, None], step), policy.device)
        memory = chunk_memory(policy, step, policy.blank_memory(1), self.length)[:, 0].cpu()

        index = torch.arange(len(memory) * self.length).view(-1, self.length)
        rows, active = map_tensors(itemgetter(index.clamp(max=len(ended) - 1)), steps), index < len(ended)
        return rows | {"memory": memory, "active": active, "score": rows["score"].where(active, -torch.inf)}

    def time_first(self, rows: Columns) -> Columns:
        steps = map_tensors(lambda part: part.transpose(0, 1).contiguous(), rows | {"memory": None})
        return steps | {"memory": rows["memory"]}

    def count_steps(self, rows: Columns) -> int:
        return int(rows["active"].sum()) if rows else 0
