"""The policies of a turn-based game's players."""

from typing import Any

from torch import Tensor

from lit_ppo.features.agents.joint import ACTIVE
from lit_ppo.features.agents.policy import MultiAgentPolicy
from lit_ppo.support.trees import rows_where
from lit_ppo.types import Step, Tensors


class TurnPolicy(MultiAgentPolicy):
    """Acts for all players in one batch, but uses the action and the new memory only of the one whose turn it is."""

    @property
    def records_memory(self) -> bool:
        """Even a large memory is recorded, since each player's moves are later picked out of the game's steps."""
        return self.memory_shape is not None

    def act(self, step: Step, memory: Any, noise: dict | None = None) -> tuple[Tensors, Any, dict]:
        action, after, extras = super().act(step, memory, noise)
        return action, None if memory is None else self._kept(step, after, memory), extras

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        return self._kept(step, super().remember(step, memory), memory)

    def summary(self) -> str:
        return "\n".join([f"A turn-based game of {', '.join(self.spec.agents)}:", *super().summary().split("\n")[1:]])

    def _kept(self, step: Step, after: Tensor, before: Tensor) -> Tensor:
        moved = {team: index.select(step.obs[ACTIVE])[None] for team, index in self.indices.items()}
        return rows_where(self.join(moved)[0], after, before)
