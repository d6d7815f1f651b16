"""The policies of a turn-based game's players, in training and once they are trained."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from lit_ppo import Segment, Step
from lit_ppo.features.agents.joint import ACTIVE
from lit_ppo.features.agents.policy import Agents, MultiAgentPolicy
from lit_ppo.features.games.source import Turns, own_moves
from lit_ppo.toolkit import MASK_KEY, Acted, Choice, Tensors, rows_where


class TurnPolicy(MultiAgentPolicy):
    """Acts for all players in one batch, but uses the action and the new memory only of the one whose turn it is."""

    @property
    def records_memory(self) -> bool:
        """Even a large memory is recorded, since each player's moves are later picked out of the game's steps."""
        return self.memory_shape is not None

    def act(self, step: Step, memory: Tensor | None, noise: Tensors | None = None) -> Acted:
        action, after, extras = super().act(step, memory, noise)
        return action, None if memory is None or after is None else self._kept(step, after, memory), extras

    def remember(self, step: Step, memory: Tensor) -> Tensor:
        return self._kept(step, super().remember(step, memory), memory)

    def outer_sources(self, whole_episodes: bool) -> dict[str, Choice]:
        return {"turns": {"class_path": Turns, "whole_games": whole_episodes}}

    def as_trained_on(self, segments: dict[str, Segment]) -> dict[str, Segment]:
        length = self.spec.steps_per_stream(len(segments[""].reward))
        return {team: own_moves(segments[team], min_length=length)[0] for team in self.teams}

    def _kept(self, step: Step, after: Tensor, before: Tensor) -> Tensor:
        moved = {team: index.select(step.obs[ACTIVE])[None] for team, index in self.indices.items()}
        return rows_where(self.join(moved)[0], after, before)


class Players(Agents):
    """Acts for the player whose turn it is. Each player's memory is kept between its turns, until `reset`."""

    def act(
        self, observation: Any, info: Any = None, deterministic: bool | None = None, state: Any = None
    ) -> dict[Hashable, Any]:
        """Map `{player: observation}` and `{player: info}` to `{player: action}`."""
        if info and MASK_KEY in info and not isinstance(info[MASK_KEY], Mapping):
            info = dict.fromkeys(observation, info)  # the mover's own info, or its `action_masks()`
        earlier = self._acted
        actions = super().act(observation, info, deterministic, state)
        self._acted |= earlier
        return actions

    def _is_same(self, given: Any, last: Any) -> bool:
        """Compare the dict's values, since a caller builds a new `{player: observation}` for each call."""
        return all(player in last and last[player] is obs for player, obs in given.items())
