"""Running totals of unfinished episodes, and records of finished ones."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from lit_ppo.envs.vector import Ending
from lit_ppo.plain import plain


class Episode(NamedTuple):
    reward: float  # the undiscounted return
    length: int
    cost: float
    info: dict[str, Any]  # of its last step
    env: int
    ended_at: int  # the roller's `vector_steps` just after it ended


class Episodes:
    """Three records, each cleared on its own with `.clear()`.

    Attributes:
        recent: The last `window` episodes.
        per_env: Each env's episodes, by env index, if `per_env` is set.
        kept: Every episode, if `keep` is set.
        total: How many have finished.
        running: [3, B]: the return, length and cost so far of each env's unfinished episode.
    """

    def __init__(self, num_envs: int, window: int, per_env: bool, keep: bool) -> None:
        self.recent: deque[Episode] = deque(maxlen=window)
        self.per_env: dict[int, list[Episode]] = {}
        self.kept: list[Episode] = []
        self.total = 0
        self.running = np.zeros((3, num_envs))
        self._by_env, self._keep = per_env, keep

    def add(self, steps: np.ndarray, endings: dict[int, Ending], vector_steps: int) -> None:
        """`steps` is [T, 3, B], like `running`, `endings` is by their index, and `vector_steps` came before them."""
        for t, step in enumerate(steps):
            self.running += step
            if (ending := endings.get(t)) is None:
                continue
            totals = self.running[:, ending.envs].T.tolist()
            self.running[:, ending.envs] = 0
            for env, info, (reward, length, cost) in zip(ending.envs, ending.infos, totals, strict=True):
                self._record(Episode(reward, int(length), cost, info, env, vector_steps + t + 1))

    def _record(self, episode: Episode) -> None:
        self.total += 1
        self.recent.append(episode)
        if self._by_env:
            self.per_env.setdefault(episode.env, []).append(episode)
        if self._keep:
            self.kept.append(episode)

    def state_dict(self) -> dict[str, Any]:
        return plain({name: getattr(self, name) for name in ("recent", "per_env", "kept", "total", "running")})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = deque(map(Episode._make, state["recent"]), self.recent.maxlen)
        self.per_env = {env: list(map(Episode._make, rows)) for env, rows in state["per_env"].items()}
        self.kept = list(map(Episode._make, state["kept"]))
        self.total = state["total"]
        self.running = state["running"].numpy().copy()
