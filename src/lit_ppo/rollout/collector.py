"""Collecting one rank's rollouts, and counting those of all ranks. `rank_state.py` saves the state that this needs."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Generator

from lit_ppo.envs.infos import DEFAULT_INFO_KEYS, keys_in, mean_logs
from lit_ppo.envs.inspection import abilities_of
from lit_ppo.envs.wrapper_state import of_wrappers, save_states, wrappers_needed
from lit_ppo.networks.policy import EnvNotes, Policy, PolicySpec
from lit_ppo.rollout.episodes import Episode, Sums, mean_stats, sum_stats
from lit_ppo.rollout.roller import Actor, Roller
from lit_ppo.seams import BatchSource, Plugin, RolloutSource
from lit_ppo.support.distributed import fail_together, gather, rank
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, derive_seed, generator, seed_globals
from lit_ppo.types import Row, Segment, with_suffix

WINDOW = 100  # the episodes that the logged means are taken over
MOST_INFO_KEYS = 1000


class Collector:
    """Collects this rank's rollouts. Every rank must call each method at the same point.

    Args:
        steps: `data.rollout_steps`.
        rollout_sources: Each wraps the one before it, so only the last is called.
        batch_sources: Pairs of a team and a batch source that serves it.

    Attributes:
        plugins: All sources, by their names in a checkpoint.
        stats: The statistics of the run after the last rollout, as plug-ins get them in `update`.
        times: The seconds that the last rollout took.
    """

    def __init__(
        self,
        policy: Policy,
        roller: Roller,
        history: "History",
        steps: int,
        rollout_sources: list[RolloutSource],
        batch_sources: list[tuple[str, BatchSource]],
    ) -> None:
        self.policy = policy
        self.roller = roller
        self.history = history
        self.steps = steps
        self.source = rollout_sources[-1]
        self.batch_sources = batch_sources
        self.plugins: dict[str, Plugin] = {source.name: source for source in rollout_sources}
        self.plugins |= {with_suffix(source.name, team): source for team, source in batch_sources}
        self.stats: dict[str, float] = {}
        self.times: dict[str, float] = {}
        self.finished_at = 0.0
        self._has_seen_wrappers = False

    def collect(self, make_actor: Callable[[Generator], Actor]) -> tuple[dict[str, Segment], dict[str, float]]:
        """Collect one rollout. Return each team's segment, and the run's statistics."""
        # Reseeding makes an epoch independent of what ran before it, such as an evaluation or a restart.
        seed, epoch = self.history.seed, self.history.epochs
        seed_globals(seed, rank(), epoch)
        actor = make_actor(generator(seed, Stream.ACTIONS, rank(), epoch))

        steps_before = self.source.env_steps
        collected = self._timed_collect(actor)
        self.stats = self._count(self.source.env_steps - steps_before)

        segments = self.policy.split({segment.step.team: segment for segment in collected})
        for team, source in self.batch_sources:
            source.add(segments[team])
        for plugin in self.plugins.values():
            plugin.update(self.stats)
        return segments, self.stats

    def start_episodes(self) -> None:
        seed, epoch = self.history.seed, self.history.epochs
        seed_globals(seed, rank(), epoch, 0)
        with fail_together():  # the seeds are consecutive over all ranks, so that no two envs can share one
            self.roller.reset(derive_seed(seed, Stream.ENVS, epoch) + rank() * self.roller.num_envs)

    def env_notes(self) -> EnvNotes:
        """Return the policy's notes on its env, with what the envs have shown so far."""
        lengths = (episode["length"] for episode in self.history.episodes)
        notes = replace(self.policy.env_notes, longest_episode=int(max(lengths, default=0)))
        if self.policy.masks.applies and not notes.is_mask_optional:
            notes = replace(notes, is_mask_optional=any(gather(self.roller.has_lacked_a_mask)))
        if notes.wrapper_states or not self._has_seen_wrappers:
            self._has_seen_wrappers = True
            with fail_together():
                states = of_wrappers(save_states(self.roller.envs)[0])
                needed = wrappers_needed(self.roller.envs)
            states, needed = gather((states, needed))[0]  # those of rank 0's first env
            notes = replace(notes, wrapper_states=states, wrappers_needed=needed)
        return notes

    def _timed_collect(self, actor: Actor) -> list[Segment]:
        started = time.perf_counter()
        env_seconds_before = self.roller.env_seconds
        with fail_together():
            segments = collect_from(self.source, actor, self.steps)
        self.finished_at = time.perf_counter()
        env_seconds = self.roller.env_seconds - env_seconds_before
        self.times = {"time/env": env_seconds, "time/acting": self.finished_at - started - env_seconds}
        return segments

    def _count(self, env_steps: int) -> dict[str, float]:
        """Add the rollout's steps and episodes to the history, and return the statistics."""
        episodes = self.roller.episodes
        stats = self.history.add_rollout(env_steps, episodes.kept, self.policy.spec)
        self.history.add_info_keys(episodes.infos, episodes.kept)
        episodes.kept.clear()
        if not abilities_of(self.roller.envs).has_separate_envs:
            stats |= mean_logs(gather(self.roller.logs.sums()))
        return stats


def collect_from(source: RolloutSource, actor: Callable, steps: int) -> list[Segment]:
    """Return the source's segments as a list, even if it gave just one."""
    given = source.collect(actor, steps)
    segments = [given] if isinstance(given, Segment) else given
    if not (isinstance(segments, list | tuple) and segments and all(isinstance(part, Segment) for part in segments)):
        raise BadInput(f"data.rollout_source must return a list of Segments from collect, not {type(given).__name__}.")
    if len({segment.step.team for segment in segments}) < len(segments):
        raise BadInput("data.rollout_source must return at most one Segment for each actor-critic from collect.")
    return list(segments)


class Ended(NamedTuple):
    """The episodes that ended in one rank's rollout: all of them, or those of one task."""

    sums: Sums
    recent: list[tuple[int, dict[str, float]]]  # when each of the last episodes ended, and its statistics

    @classmethod
    def of(cls, episodes: list[Episode], spec: PolicySpec) -> "Ended":
        stats = [episode.stats | spec.partial_returns(episode.info) for episode in episodes]
        times = (episode.ended_at for episode in episodes[-WINDOW:])
        return cls(sum_stats(stats), list(zip(times, stats[-WINDOW:], strict=True)))


class Report(NamedTuple):
    """One rank's rollout."""

    env_steps: int
    ended: dict[str, Ended]  # by task, and all under ""
    agent_returns: list[list[float]]


@dataclass
class History:
    """A run's counters and recent episodes. All ranks hold the same, so a resume may change the number of ranks."""

    total_steps: int
    seed: int = 0
    epochs: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    episodes: deque[dict[str, float]] = field(default_factory=lambda: deque(maxlen=WINDOW))  # their statistics
    agent_returns: deque[list[float]] = field(default_factory=lambda: deque(maxlen=WINDOW))  # of several agents
    info_keys: set[str] = field(default_factory=set)  # those that an env is known to have given
    task_of_env: Sequence[str] = ()  # on each rank, if there are tasks
    task_episodes: dict[str, deque[dict[str, float]]] = field(default_factory=dict)

    def windows(self) -> dict[str, deque[dict[str, float]]]:
        """Return each task's own recent episodes, so that short ones cannot crowd out the others, and all under ""."""
        tasks = dict.fromkeys(self.task_of_env)
        return {"": self.episodes} | {task: self.task_episodes.setdefault(task, deque(maxlen=WINDOW)) for task in tasks}

    def add_rollout(self, env_steps: int, episodes: list[Episode], spec: PolicySpec) -> dict[str, float]:
        """Add the rollouts of all ranks. Return the statistics that plug-ins get in `update`."""
        windows = self.windows()
        by_task: dict[str, list[Episode]] = {task: [] for task in windows} | {"": episodes}
        if self.task_of_env:
            for episode in episodes:
                by_task[self.task_of_env[episode.env]].append(episode)
        report = Report(
            env_steps,
            ended={task: Ended.of(of_task, spec) for task, of_task in by_task.items()},
            agent_returns=[returns for episode in episodes[-WINDOW:] if (returns := spec.agent_returns(episode.info))],
        )
        reports = gather(report)
        self.epochs += 1
        for report in reports:
            self.env_steps += report.env_steps
            self.agent_returns.extend(report.agent_returns)
        latest: dict[str, float] = {}
        for task, window in windows.items():
            ended = [report.ended[task] for report in reports]
            in_order = sorted(chain(*(part.recent for part in ended)), key=itemgetter(0))
            window.extend(numbers for _, numbers in in_order)
            means = mean_stats(*(part.sums for part in ended))
            latest |= {with_suffix(f"rollout/{name}", task): value for name, value in means.items()}
        logged = {name: value for name, value in self.metrics().items() if value is not None}
        return logged | latest | {"progress": self.env_steps / self.total_steps}

    def add_info_keys(self, recorded: Iterable[str], episodes: list[Episode]) -> None:
        """Note the keys that were recorded at some step, and the others in the last infos of recent episodes."""
        keys = set(recorded)
        if len(self.info_keys) < MOST_INFO_KEYS:  # an env may make up new keys without end
            keys.update(*(keys_in(episode.info) for episode in episodes[-WINDOW:] if episode.info))
        self.info_keys.update(*gather(keys))

    def add_seconds(self, seconds: float) -> None:
        self.seconds += seconds

    def metrics(self) -> Row:
        row: Row = {"env_steps": self.env_steps}
        for task, window in self.windows().items():
            means = dict.fromkeys(("return", "length", *DEFAULT_INFO_KEYS)) | mean_stats(sum_stats(window))
            row |= {with_suffix(f"episode/{name}", task): value for name, value in means.items()}
        return row

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": self.epochs,
            "env_steps": self.env_steps,
            "seconds": self.seconds,
            "episodes": [*self.episodes],
            "agent_returns": [*self.agent_returns],
            "info_keys": sorted(self.info_keys),
            "task_episodes": {task: [*window] for task, window in self.windows().items() if task},
        }

    def load_state_dict(self, state: dict[str, Any], seed: int) -> None:
        self.seed = seed
        self.epochs = state["epochs"]
        self.env_steps = state["env_steps"]
        self.seconds = state["seconds"]
        self.episodes = deque(state["episodes"], WINDOW)
        self.agent_returns = deque(state["agent_returns"], WINDOW)
        self.info_keys = set(state["info_keys"])
        self.task_episodes = {task: deque(stats, WINDOW) for task, stats in state.get("task_episodes", {}).items()}
