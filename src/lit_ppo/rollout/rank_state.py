"""Saving what one rank holds, and starting from it. Every rank must call each method at the same point."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.wrapper_state import check_nothing_is_hidden, lacking, load_states, save_states
from lit_ppo.rollout.collector import Collector
from lit_ppo.support.distributed import fail_together, gather, rank, world_size
from lit_ppo.support.errors import BadInput
from lit_ppo.support.packing import unpack
from lit_ppo.support.trees import to_serializable

log = logging.getLogger(__name__)

QUEUE = "queue"  # the name of the source that `data.whole_episodes` adds


class Part(Protocol):
    """Something whose state differs from rank to rank."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def drop_unfinished(self) -> None: ...


class UsersPart(Part, Protocol):
    """A part that holds a user's own objects, some of which a checkpoint may be unable to restore."""

    problems: list[str]  # with its last `state_dict`

    def start(self) -> None:
        """Note what it holds before anything is restored."""


class RankState:
    """The roller, the env wrappers and the other parts, each by its name in a checkpoint."""

    def __init__(self, collector: Collector, users_parts: Mapping[str, UsersPart], others: Mapping[str, Part]) -> None:
        self.collector = collector
        self.roller = collector.roller
        self.users_parts = users_parts
        self.parts = {**others, **users_parts}
        self._large = [name for name, plugin in collector.plugins.items() if getattr(plugin, "is_large", False)]

    @property
    def problems(self) -> list[str]:
        return [problem for part in self.users_parts.values() for problem in part.problems]

    def save(self, with_large: bool = True) -> dict[str, Any]:
        """Return this rank's state, with or without large batch sources such as the replay."""
        state = {"roller": self.roller.state_dict()}
        state |= {name: part.state_dict() for name, part in self.parts.items() if with_large or name not in self._large}
        if any(of_envs := save_states(self.roller.envs)):
            state["data.wrappers"] = to_serializable(of_envs)
        return state

    def start(self, saved: list[dict[str, Any]] | None) -> None:
        """Resume from `saved`, which has an entry for each rank. If that fails, start new episodes on all ranks."""
        notes, envs = self.collector.policy.env_notes, self.roller.envs
        for plugin in self.collector.plugins.values():
            plugin.to(self.collector.policy.device)
        for part in self.users_parts.values():
            part.start()
        with fail_together():
            if names := lacking(notes.wrappers_needed, envs):
                raise BadInput(f"The policy was trained on what the wrapper {names} gives. Add that to data.wrappers.")
            if saved is None:
                check_nothing_is_hidden(envs)
            problem = None if saved is None else self._restore(saved)
            # A new run that starts from trained weights also takes over the wrapper state from that training.
            states = saved[rank() % len(saved)].get("data.wrappers") if saved else [notes.wrapper_states]
            if states and states[0]:
                load_states(envs, states)
        if saved is None:
            self.collector.start_episodes()
        elif problem := next(filter(None, gather(problem)), None):
            if rank() == 0:
                log.warning(f"The resume is not exact, and new episodes start: {problem}.")
            self.restart_episodes()

    def restart_episodes(self) -> None:
        self.roller.vector_steps = 0  # all ranks must agree on it, and only some may have restored it
        for part in self.parts.values():
            part.drop_unfinished()
        self.collector.start_episodes()

    def _restore(self, saved: list[dict[str, Any]]) -> str | None:
        """Load this rank's state. Return the reason why it cannot resume in mid-episode, if there is one."""
        # An added rank copies rank 0's state, such as a curriculum's level, but none of its stored experience.
        stored = [*self._large, QUEUE]
        mine = saved[rank()] if rank() < len(saved) else {key: saved[0][key] for key in saved[0].keys() - stored}
        for name, part in self.parts.items():
            if name in mine:
                part.load_state_dict(mine[name])
        if rank() == 0:
            for name, key in {self.collector.plugins[key].name: key for key in self._large}.items():
                _warn_if_lost(name, key, saved)
        self.roller.reset_options = unpack(mine["roller"]["reset_options"])  # they apply to new episodes too
        if rank() < len(saved):
            self.roller.episodes.load_finished(mine["roller"]["episodes"])
        if len(saved) != world_size():
            return f"the checkpoint has {len(saved)} ranks and this run has {world_size()}"
        if bool(mine.get(QUEUE)) != (QUEUE in self.parts):
            # Whole episodes reach the plug-ins as one stream, so totals that they keep for each stream no longer fit.
            return "data.whole_episodes has changed"
        try:
            self.roller.load_state_dict(mine["roller"])
        except CannotRestore as problem:
            return str(problem)
        return None


def _warn_if_lost(name: str, key: str, saved: list[dict[str, Any]]) -> None:
    if key not in saved[0]:
        log.warning(f"The {name} starts empty: this checkpoint has none. In a run's folder, only last.ckpt holds it.")
    elif len(saved) != world_size():
        fate = "are dropped" if len(saved) > world_size() else "start empty"
        log.warning(f"Each rank has its own {name}, so those from rank {min(len(saved), world_size())} on {fate}.")
