"""How far a run has come. It is the same on every rank, so it outlives a change in their number."""

from collections import deque
from statistics import fmean
from typing import Any

from lit_ppo.data.episodes import Episode
from lit_ppo.distributed import gather
from lit_ppo.lineup import Lineup, team_returns
from lit_ppo.metrics import Row, team_means
from lit_ppo.spaces import Spec

WINDOW = 100


class History:
    def __init__(self) -> None:
        self.epochs = 0
        self.env_steps = 0
        self.seconds = 0.0
        self.saw_cost = False
        self.latest_cost: float | None = None  # the mean over the episodes that ended in the latest rollout
        # Return, length and cost, and a dict of each team's return.
        self.episodes: deque[tuple[Any, ...]] = deque(maxlen=WINDOW)

    def add_rollout(self, env_steps: int, episodes: list[Episode], spec: Spec | Lineup, saw_cost: bool) -> None:
        """Add this rank's rollout and every other's."""
        recent = [
            (episode.ended_at, episode.reward, episode.length, episode.cost, team_returns(spec, episode.info))
            for episode in episodes[-WINDOW:]
        ]
        mine = (env_steps, recent, len(episodes), sum(episode.cost for episode in episodes), saw_cost)
        steps, ranks, ended, costs, saw_costs = zip(*gather(mine), strict=True)
        self.epochs += 1
        self.env_steps += sum(steps)
        self.saw_cost |= any(saw_costs)
        self.latest_cost = sum(costs) / sum(ended) if any(ended) else None
        in_order = sorted((row for rows in ranks for row in rows), key=lambda row: row[0])
        self.episodes.extend(row[1:] for row in in_order)

    def metrics(self) -> Row:
        row: Row = {"env_steps": self.env_steps}
        for column, name in enumerate(("return", "length", "cost")):
            row[f"episode/{name}"] = fmean(episode[column] for episode in self.episodes) if self.episodes else None
        return row | team_means("episode/return", [episode[3] for episode in self.episodes])

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"episodes": list(self.episodes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, episodes=deque(state["episodes"], WINDOW))
