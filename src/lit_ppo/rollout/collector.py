"""Collecting one rank's rollouts, and saving and restoring the state that this needs."""

import logging
import time
from collections.abc import Callable
from typing import Any

from torch import Generator

from lit_ppo.core.packing import unpack
from lit_ppo.core.protocols import BatchSource, Plugin, RolloutSource
from lit_ppo.core.types import Segment, with_suffix
from lit_ppo.envs.logs import mean_logs
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.wrapper_state import load_states, save_states, warn_if_unused
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.history import History
from lit_ppo.rollout.roller import Roller
from lit_ppo.support.distributed import fail_together, gather, rank, world_size
from lit_ppo.support.errors import BadInput
from lit_ppo.support.seeding import Stream, derive_seed, generator, seed_globals
from lit_ppo.support.serialization import to_serializable

log = logging.getLogger(__name__)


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

    def start(self, seed: int, saved: list[dict[str, Any]] | None) -> None:
        """Resume from `saved`, which has an entry for each rank. If that fails, start new episodes on all ranks."""
        self.seed, self.roller.memory = seed, self.policy.blank_memory(self.roller.num_envs)
        for plugin in self.plugins.values():
            plugin.to(self.policy.device)
        with fail_together():
            problem = None if saved is None else self._restore(saved)
            # A new run that starts from trained weights also takes over the wrapper state from that training.
            states = saved[rank() % len(saved)].get("data.wrappers") if saved else [self.policy.wrapper_states]
            if states and states[0]:
                load_states(self.roller.envs, states)
        if saved is not None:
            if (problem := next(filter(None, gather(problem)), None)) is None:
                self._tell_policy(is_first=True)
                return
            if rank() == 0:
                log.warning(f"The resume is not exact, and new episodes start: {problem}.")
            self.drop_unfinished()
        self.start_episodes()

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
            warn_if_unused(self.policy.wrapper_states, self.roller.envs)
        self._tell_policy(is_first=True)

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
        roller.episodes.kept.clear()
        if not roller.envs.metadata.get("restorable"):  # single envs pass on no logs
            stats |= mean_logs(gather(roller.logs.sums()))
        self._tell_policy()

        segments = self.policy.split({segment.step.team: segment for segment in collected})
        for key, batch_source in self.batch_sources:
            batch_source.add(segments[key])
        for plugin in self.plugins.values():
            plugin.update(stats)
        return segments, stats

    def state_dict(self, whole: bool = True) -> dict[str, Any]:
        """Return this rank's state. If `whole` is false, large batch sources such as the replay are left out."""
        names = [name for name in self.parts if whole or name not in self._large()]
        state = {"roller": self.roller.state_dict()} | {name: self.parts[name].state_dict() for name in names}
        if self.policy.wrapper_states:
            state["data.wrappers"] = to_serializable(save_states(self.roller.envs))
        return state

    def _tell_policy(self, is_first: bool = False) -> None:
        """Give the policy what evaluation needs: the longest episode, and the wrapper state of rank 0's first env."""
        self.policy.longest_episode = int(max((own["length"] for own in self.history.episodes), default=0))
        if is_first or self.policy.wrapper_states:
            with fail_together():
                states = save_states(self.roller.envs)[0]
            self.policy.wrapper_states = gather(states)[0]

    def _large(self) -> list[str]:
        return [name for name, plugin in self.plugins.items() if getattr(plugin, "is_large", False)]

    def _restore(self, saved: list[dict[str, Any]]) -> str | None:
        """Load this rank's state. Return the reason why it cannot resume in mid-episode, if there is one."""
        # An added rank copies rank 0's state, such as a curriculum's level, but none of its stored experience.
        stored = [*self._large(), "queue"]
        mine = saved[rank()] if rank() < len(saved) else {key: saved[0][key] for key in saved[0].keys() - stored}
        for name in self.parts:
            if name in mine:
                self.parts[name].load_state_dict(mine[name])
        if rank() == 0:
            for name, key in {self.plugins[key].name: key for key in self._large()}.items():
                _warn_if_lost(name, key, saved)
        self.roller.reset_options = unpack(mine["roller"]["reset_options"])  # they apply to new episodes too
        if len(saved) != world_size():
            return f"the checkpoint has {len(saved)} ranks and this run has {world_size()}"
        if bool(mine.get("queue")) != ("queue" in self.parts):
            # Whole episodes reach the plug-ins as one stream, so totals that they keep for each stream no longer fit.
            return "data.whole_episodes has changed"
        try:
            self.roller.load_state_dict(mine["roller"])
        except CannotRestore as problem:
            return str(problem)
        return None


def collect_from(source: RolloutSource, actor: Callable, steps: int) -> list[Segment]:
    """Return the source's segments as a list, even if it gave just one."""
    given: Any = source.collect(actor, steps)
    segments = [given] if isinstance(given, Segment) else given
    if not (isinstance(segments, list | tuple) and segments and all(isinstance(own, Segment) for own in segments)):
        raise BadInput(f"data.rollout_source must return a list of Segments from collect, not {type(given).__name__}.")
    if len({own.step.team for own in segments}) < len(segments):
        raise BadInput("data.rollout_source must return at most one Segment for each actor-critic from collect.")
    return list(segments)


def _warn_if_lost(name: str, key: str, saved: list[dict[str, Any]]) -> None:
    if key not in saved[0]:
        log.warning(f"The {name} starts empty: this checkpoint has none. In a run's folder, only last.ckpt holds it.")
    elif len(saved) != world_size():
        fate = "are dropped" if len(saved) > world_size() else "start empty"
        log.warning(f"Each rank has its own {name}, so those from rank {min(len(saved), world_size())} on {fate}.")
