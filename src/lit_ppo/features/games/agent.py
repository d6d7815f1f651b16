"""A trained policy that can move for any player of a turn-based game."""

from collections.abc import Mapping
from typing import Any

from lit_ppo.envs.spaces.masks import KEY
from lit_ppo.features.agents.agent import Agents


class Players(Agents):
    """Acts for the player whose turn it is. Each player's memory is kept between its turns, until `reset`."""

    def act(
        self, observation: Any, info: Any = None, deterministic: bool | None = None, state: Any = None
    ) -> dict[Any, Any]:
        """Map `{player: observation}` and `{player: info}` to `{player: action}`."""
        if info and KEY in info and not isinstance(info[KEY], Mapping):
            info = dict.fromkeys(observation, info)  # the mover's own info, or its `action_masks()`
        earlier, actions = self._acted, super().act(observation, info, deterministic, state)
        self._acted = self._acted | earlier
        return actions

    def _is_last(self, observation: Any) -> bool:
        """Compare the dict's values, since a caller builds a new `{player: observation}` for each call."""
        last = self._last[0] if self._last else {}
        return all(player in last and last[player] is own for player, own in observation.items())
