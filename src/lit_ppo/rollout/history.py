"""A run's counters and recent episodes. All ranks hold the same, so a resume may change the number of ranks."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from lit_ppo.envs.infos import ALWAYS, keys_in
from lit_ppo.networks.policy import PolicySpec
from lit_ppo.rollout.episodes import Episode, Sums, mean_stats, sum_stats
from lit_ppo.support.distributed import gather
from lit_ppo.types import Row

WINDOW = 100  # the episodes that the logged means are taken over
MOST_INFO_KEYS = 1000


class Report(NamedTuple):
    """One rank's rollout."""

    env_steps: int
    sums: Sums
    recent: list[tuple[int, dict[str, float]]]  # when each of the last episodes ended, and its statistics
    agent_returns: list[list[float]]


@dataclass
class History:
    total_steps: int
    seed: int = 0
    epochs: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    episodes: deque[dict[str, float]] = field(default_factory=lambda: deque(maxlen=WINDOW))  # their statistics
    agent_returns: deque[list[float]] = field(default_factory=lambda: deque(maxlen=WINDOW))  # of several agents
    info_keys: set[str] = field(default_factory=set)  # those that an env is known to have given

    def add_rollout(self, env_steps: int, episodes: list[Episode], spec: PolicySpec) -> dict[str, float]:
        """Add the rollouts of all ranks. Return the statistics that plug-ins get in `update`."""
        stats = [episode.stats | spec.partial_returns(episode.info) for episode in episodes]
        recent = zip(episodes[-WINDOW:], stats[-WINDOW:], strict=True)
        report = Report(
            env_steps,
            sum_stats(stats),
            recent=[(episode.ended_at, numbers) for episode, numbers in recent],
            agent_returns=[returns for episode in episodes[-WINDOW:] if (returns := spec.agent_returns(episode.info))],
        )
        reports = gather(report)
        self.epochs += 1
        for report in reports:
            self.env_steps += report.env_steps
            self.agent_returns.extend(report.agent_returns)
        in_order = sorted(chain(*(report.recent for report in reports)), key=itemgetter(0))
        self.episodes.extend(numbers for _, numbers in in_order)
        latest = {f"rollout/{name}": value for name, value in mean_stats(*(report.sums for report in reports)).items()}
        logged = {name: value for name, value in self.metrics().items() if value is not None}
        return logged | latest | {"progress": self.env_steps / self.total_steps}

    def add_info_keys(self, recorded: Iterable[str], episodes: list[Episode]) -> None:
        """Note the keys that were recorded at some step, and the others in the last infos of recent episodes."""
        keys = set(recorded)
        if len(self.info_keys) < MOST_INFO_KEYS:  # an env may make up new keys without end
            keys.update(*(keys_in(episode.info) for episode in episodes[-WINDOW:]))
        self.info_keys.update(*gather(keys))

    def add_seconds(self, seconds: float) -> None:
        self.seconds += seconds

    def metrics(self) -> Row:
        means = dict.fromkeys(("return", "length", *ALWAYS)) | mean_stats(sum_stats(self.episodes))
        return {"env_steps": self.env_steps} | {f"episode/{name}": value for name, value in means.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": self.epochs,
            "env_steps": self.env_steps,
            "seconds": self.seconds,
            "episodes": [*self.episodes],
            "agent_returns": [*self.agent_returns],
            "info_keys": sorted(self.info_keys),
        }

    def load_state_dict(self, state: dict[str, Any], seed: int) -> None:
        self.seed = seed
        self.epochs = state["epochs"]
        self.env_steps = state["env_steps"]
        self.seconds = state["seconds"]
        self.episodes = deque(state["episodes"], WINDOW)
        self.agent_returns = deque(state["agent_returns"], WINDOW)
        self.info_keys = set(state["info_keys"])
