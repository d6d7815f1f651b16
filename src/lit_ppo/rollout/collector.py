"""Collecting one rank's rollouts. `collector_state.py` saves and restores the state that this needs."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Generator

from lit_ppo.envs.abilities import abilities_of
from lit_ppo.envs.logs import mean_logs
from lit_ppo.envs.wrapper_effects import wrappers_needed
from lit_ppo.envs.wrapper_state import of_wrappers, save_states
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.history import History
from lit_ppo.rollout.roller import Roller
from lit_ppo.seams import BatchSource, Plugin, RolloutSource
from lit_ppo.support.distributed import fail_together, gather, rank
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, derive_seed, generator, seed_globals
from lit_ppo.types import Segment, with_suffix


class Collector:
    """Collects this rank's rollouts. Every rank must call each method at the same point.

    Attributes:
        batch_sources: Pairs of an actor-critic's name and a batch source that serves it.
        plugins: The datamodule's plug-ins, by their names in the checkpoint.
        parts: Everything whose state is saved for each rank, by its name in the checkpoint.
    """

    roller: Roller
    parts: dict[str, Any]
    source: RolloutSource
    seed: int

    def __init__(self, policy: Policy, history: History, steps: int) -> None:
        self.policy, self.history, self.steps = policy, history, steps
        self.batch_sources: list[tuple[str, BatchSource]] = []
        self.plugins: dict[str, Plugin] = {}

    def add(self, name: str, plugin: RolloutSource | BatchSource, key: str = "") -> None:
        """Add a plug-in for the actor-critic `key`, or for the whole policy.

        A rollout source must wrap the one that was added before it, since only the last is called.
        """
        vars(plugin).update(name=name, policy=self.policy.actor_critics.get(key, self.policy))
        self.plugins[with_suffix(name, key)] = plugin
        if isinstance(plugin, BatchSource):
            self.batch_sources.append((key, plugin))
        else:
            self.source = plugin

    def drop_unfinished(self) -> None:
        self.roller.vector_steps = 0  # all ranks must agree on it, and only some may have restored it
        for part in self.parts.values():
            part.drop_unfinished()

    def start_episodes(self) -> None:
        # The seeds are consecutive over all ranks, so that no two envs can share one.
        seed = derive_seed(self.seed, Stream.ENVS, self.history.epochs) + rank() * self.roller.num_envs
        seed_globals(self.seed, rank(), self.history.epochs, 0)
        with fail_together():
            self.roller.reset(seed)
        self.tell_policy(is_first=True)

    def collect(self, make_actor: Callable[[Generator], Any]) -> tuple[dict[str, Segment], dict[str, float]]:
        """Seed this process and collect one rollout. Return each actor-critic's segment, and the run's statistics."""
        counters, source, roller = (rank(), self.history.epochs), self.source, self.roller
        # Reseeding makes an epoch independent of what ran before it, such as an evaluation or a restart.
        seed_globals(self.seed, *counters)
        actor = make_actor(generator(self.seed, Stream.ACTIONS, *counters))
        roller.env_seconds, started, before = 0.0, time.perf_counter(), source.env_steps
        with fail_together():
            collected = collect_from(source, actor, self.steps)
        self.rolled_at = time.perf_counter()
        self.times = {"time/env": roller.env_seconds, "time/acting": self.rolled_at - started - roller.env_seconds}
        self.stats = stats = self.history.add_rollout(source.env_steps - before, roller.episodes.kept, self.policy.spec)
        self.history.add_info_keys(roller.episodes.infos, roller.episodes.kept)
        roller.episodes.kept.clear()
        if not abilities_of(roller.envs).filters_infos:
            stats |= mean_logs(gather(roller.logs.sums()))
        self.tell_policy()

        segments = self.policy.split({segment.step.team: segment for segment in collected})
        for key, batch_source in self.batch_sources:
            batch_source.add(segments[key])
        for plugin in self.plugins.values():
            plugin.update(stats)
        return segments, stats

    def tell_policy(self, is_first: bool = False) -> None:
        """Tell the policy what it is trained with, so that it is given the same when it is scored or deployed."""
        policy, envs = self.policy, self.roller.envs
        notes = replace(
            policy.env_notes, longest_episode=int(max((own["length"] for own in self.history.episodes), default=0))
        )
        if policy.masks.applies and not notes.is_mask_optional:
            notes = replace(notes, is_mask_optional=any(gather(self.roller.has_lacked_a_mask)))
        if is_first or notes.wrapper_states:
            with fail_together():
                states, needed = of_wrappers(save_states(envs)[0]), wrappers_needed(envs)
            states, needed = gather((states, needed))[0]  # those of rank 0's first env
            notes = replace(notes, wrapper_states=states, wrappers_needed=needed)
        policy.note_env(notes)


def collect_from(source: RolloutSource, actor: Callable, steps: int) -> list[Segment]:
    """Return the source's segments as a list, even if it gave just one."""
    given: Any = source.collect(actor, steps)
    segments = [given] if isinstance(given, Segment) else given
    if not (isinstance(segments, list | tuple) and segments and all(isinstance(own, Segment) for own in segments)):
        raise BadInput(f"data.rollout_source must return a list of Segments from collect, not {type(given).__name__}.")
    if len({own.step.team for own in segments}) < len(segments):
        raise BadInput("data.rollout_source must return at most one Segment for each actor-critic from collect.")
    return list(segments)
