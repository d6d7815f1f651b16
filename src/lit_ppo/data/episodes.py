"""Running totals of unfinished episodes, and records of finished ones."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from lit_ppo.envs.vector import Outcome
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

    def add_step(self, outcome: Outcome, active: np.ndarray, vector_steps: int) -> None:
        self.running += (outcome.reward, active, outcome.cost)
        for env, info in zip(outcome.ended.tolist(), outcome.ended_infos, strict=True):
            reward, length, cost = self.running[:, env].tolist()
            self.running[:, env] = 0
            episode = Episode(reward, int(length), cost, info, env, vector_steps)
            self.total += 1
            self.recent.append(episode)
            if self._by_env:
                self.per_env.setdefault(env, []).append(episode)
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
