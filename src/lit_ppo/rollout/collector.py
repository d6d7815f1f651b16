"""Collecting one rank's rollouts. `rank_state.py` saves and restores the state that this needs."""

import time
from collections.abc import Callable
from dataclasses import replace

from torch import Generator

from lit_ppo.envs.abilities import abilities_of
from lit_ppo.envs.logs import mean_logs
from lit_ppo.envs.wrapper_effects import wrappers_needed
from lit_ppo.envs.wrapper_state import of_wrappers, save_states
from lit_ppo.networks.policy import EnvNotes, Policy
from lit_ppo.rollout.actor import Actor
from lit_ppo.rollout.history import History
from lit_ppo.rollout.roller import Roller
from lit_ppo.seams import BatchSource, Plugin, RolloutSource
from lit_ppo.support.distributed import fail_together, gather, rank
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, derive_seed, generator, seed_globals
from lit_ppo.types import Segment, with_suffix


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
        history: History,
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
        if not abilities_of(self.roller.envs).filters_infos:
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
