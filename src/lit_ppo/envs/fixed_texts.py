"""Texts that can have only one value, as the mission of most MiniGrid tasks. Encoding them would only cost time."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Dict

from lit_ppo.support.errors import BadInput


def fixed_texts(space: Any) -> list[str]:
    """Return the keys of a Dict whose spaces hold one text each. BabyAI's declares no placeholders, but holds any."""
    entries: Iterable[tuple[str, Any]] = space.items() if isinstance(space, Dict) else ()
    texts = {key: own.mission_func() for key, own in entries if getattr(own, "ordered_placeholders", ()) is None}
    return [key for key, text in texts.items() if not space[key].contains(f"{text} and more")]


class FixedTexts(gym.Wrapper):
    """Refuses such a text if it changes between episodes after all, since the policy would not see that."""

    def __init__(self, env: gym.Env, keys: list[str]) -> None:
        super().__init__(env)
        self._keys = keys
        self._seen: dict[str, str] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        obs = result[0] if isinstance(result, tuple) and isinstance(result[0], dict) else {}
        for key in obs.keys() & self._keys:
            if obs[key] != self._seen.setdefault(key, obs[key]):
                raise BadInput(
                    f"data.env gives both {self._seen[key]!r} and {obs[key]!r} as its {key!r}, but its space holds "
                    "one text alone. Give its MissionSpace ordered_placeholders, or declare it as a Text."
                )
        return result
