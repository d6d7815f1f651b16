"""The policies of a turn-based game's players, in training and once they are trained."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lit_ppo.envs.spaces.masks import KEY
from lit_ppo.features.agents.agent import Agents
from lit_ppo.features.agents.joint import ACTIVE
from lit_ppo.features.agents.policy import MultiAgentPolicy
from lit_ppo.networks.policy import Acted
from lit_ppo.support.trees import rows_where
from lit_ppo.types import Step, Tensors


class TurnPolicy(MultiAgentPolicy):
    """Acts for all players in one batch, but uses the action and the new memory only of the one whose turn it is."""

    @property
    def records_memory(self) -> bool:
        """Even a large memory is recorded, since each player's moves are later picked out of the game's steps."""
        return self.memory_shape is not None

    def act(self, step: Step, memory: Tensor | None, noise: Tensors | None = None) -> Acted:
        action, after, extras = super().act(step, memory, noise)
        if memory is not None and after is not None:
            after = self._kept(step, after, memory)
        return action, after, extras

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        return self._kept(step, super().remember(step, memory), memory)

    def _title(self) -> str:
        return f"A turn-based game of {', '.join(self.spec.agents)}:"

    def _kept(self, step: Step, after: Tensor, before: Tensor) -> Tensor:
        moved = {team: index.select(step.obs[ACTIVE])[None] for team, index in self.indices.items()}
        return rows_where(self.join(moved)[0], after, before)


class Players(Agents):
    """Acts for the player whose turn it is. Each player's memory is kept between its turns, until `reset`."""

    def act(
        self, observation: Any, info: Any = None, deterministic: bool | None = None, state: Any = None
    ) -> dict[Any, Any]:
        """Map `{player: observation}` and `{player: info}` to `{player: action}`."""
        if info and KEY in info and not isinstance(info[KEY], Mapping):
            info = dict.fromkeys(observation, info)  # the mover's own info, or its `action_masks()`
        earlier = self._acted
        actions = super().act(observation, info, deterministic, state)
        self._acted = self._acted | earlier
        return actions

    def _is_last(self, observation: Any) -> bool:
        """Compare the dict's values, since a caller builds a new `{player: observation}` for each call."""
        last = self._last[0] if self._last else {}
        return all(player in last and last[player] is own for player, own in observation.items())
