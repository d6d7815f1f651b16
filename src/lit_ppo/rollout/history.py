"""How far a run has come. It is the same on every rank, so it outlives a change in their number."""

from collections import deque
from typing import Any

from lit_ppo.core.types import Row
from lit_ppo.envs.infos import ALWAYS
from lit_ppo.rollout.episodes import Episode, mean_stats, sum_stats
from lit_ppo.support.distributed import gather

WINDOW = 100


class History:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.epochs = 0
        self.env_steps = 0
        self.seconds = 0.0
        self.episodes: deque[dict[str, float]] = deque(maxlen=WINDOW)  # the statistics of the latest ones

    @property
    def progress(self) -> float:
        return self.env_steps / self.total_steps

    def add_rollout(self, env_steps: int, episodes: list[Episode], spec: Any) -> dict[str, float]:
        """Add this rank's rollout and every other's. Return the statistics that plug-ins get in `update`."""
        stats = [episode.stats | spec.partial_returns(episode.info) for episode in episodes]
        recent = [(episode.ended_at, own) for episode, own in zip(episodes[-WINDOW:], stats[-WINDOW:], strict=True)]
        steps, ranks, sums = zip(*gather((env_steps, recent, sum_stats(stats))), strict=True)
        self.epochs += 1
        self.env_steps += sum(steps)
        self.episodes.extend(own for _, own in sorted((row for rows in ranks for row in rows), key=lambda row: row[0]))
        latest = {f"rollout/{name}": value for name, value in mean_stats(*sums).items()}
        return (
            {name: value for name, value in self.metrics().items() if value is not None}
            | latest
            | {"progress": self.progress}
        )

    def metrics(self) -> Row:
        means = dict.fromkeys(("return", "length", *ALWAYS)) | mean_stats(sum_stats(self.episodes))
        return {"env_steps": self.env_steps} | {f"episode/{name}": value for name, value in means.items()}

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in ("epochs", "env_steps", "seconds")}
        return counters | {"episodes": list(self.episodes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, episodes=deque(state["episodes"], WINDOW))
