"""A trained policy that plays any of a turn-based game's seats."""

from collections.abc import Mapping
from typing import Any

from lit_ppo.core.masks import KEY
from lit_ppo.multiagent.agent import Agents


class Players(Agents):
    """Give `act` the player whose turn it is. Each player's memory waits for its next turn, until `reset`."""

    def act(self, observation: Any, info: Any = None, deterministic: bool = True, state: Any = None) -> dict[Any, Any]:
        """Map `{player: observation}` and `{player: info}` to `{player: action}`."""
        if info and KEY in info and not isinstance(info[KEY], Mapping):
            info = dict.fromkeys(observation, info)  # the mover's own info, or its `action_masks()`
        earlier, actions = self._acted, super().act(observation, info, deterministic, state)
        self._acted = self._acted | earlier
        return actions

    def _is_last(self, observation: Any) -> bool:
        """Look inside the dict, since a caller writes `{player: observation}` anew for each call."""
        last = self._last[0] if self._last else {}
        return all(player in last and last[player] is own for player, own in observation.items())
