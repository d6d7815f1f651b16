"""Saving a collector's state, and starting it from a saved one. Every rank must call these at the same point."""

import logging
from typing import Any

from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.wrapper_effects import check_nothing_is_hidden
from lit_ppo.envs.wrapper_state import lacking, load_states, save_states
from lit_ppo.rollout.collector import Collector
from lit_ppo.support.distributed import fail_together, gather, rank, world_size
from lit_ppo.support.errors import BadInput
from lit_ppo.support.packing import unpack
from lit_ppo.support.plugin_state import PluginState
from lit_ppo.support.serialization import to_serializable

log = logging.getLogger(__name__)


def save_collector(collector: Collector, whole: bool = True) -> dict[str, Any]:
    """Return this rank's state. If `whole` is false, large batch sources such as the replay are left out."""
    names = [name for name in collector.parts if whole or name not in _large(collector)]
    state = {"roller": collector.roller.state_dict()} | {name: collector.parts[name].state_dict() for name in names}
    if any(of_envs := save_states(collector.roller.envs)):
        state["data.wrappers"] = to_serializable(of_envs)
    return state


def start_collector(collector: Collector, seed: int, saved: list[dict[str, Any]] | None) -> None:
    """Resume from `saved`, which has an entry for each rank. If that fails, start new episodes on all ranks."""
    collector.seed, collector.roller.memory = seed, collector.policy.blank_memory(collector.roller.num_envs)
    for plugin in collector.plugins.values():
        plugin.to(collector.policy.device)
    for part in collector.parts.values():
        if isinstance(part, PluginState):
            part.start()
    with fail_together():
        if names := lacking(collector.policy.env_notes.wrappers_needed, collector.roller.envs):
            raise BadInput(f"The policy was trained on what the wrapper {names} gives. Add that to data.wrappers.")
        if saved is None:
            check_nothing_is_hidden(collector.roller.envs)
        problem = None if saved is None else _restore(collector, saved)
        # A new run that starts from trained weights also takes over the wrapper state from that training.
        states = (
            saved[rank() % len(saved)].get("data.wrappers") if saved else [collector.policy.env_notes.wrapper_states]
        )
        if states and states[0]:
            load_states(collector.roller.envs, states)
    if saved is not None:
        if (problem := next(filter(None, gather(problem)), None)) is None:
            collector.tell_policy(is_first=True)
            return
        if rank() == 0:
            log.warning(f"The resume is not exact, and new episodes start: {problem}.")
        collector.drop_unfinished()
    collector.start_episodes()


def _large(collector: Collector) -> list[str]:
    return [name for name, plugin in collector.plugins.items() if getattr(plugin, "is_large", False)]


def _restore(collector: Collector, saved: list[dict[str, Any]]) -> str | None:
    """Load this rank's state. Return the reason why it cannot resume in mid-episode, if there is one."""
    # An added rank copies rank 0's state, such as a curriculum's level, but none of its stored experience.
    stored = [*_large(collector), "queue"]
    mine = saved[rank()] if rank() < len(saved) else {key: saved[0][key] for key in saved[0].keys() - stored}
    for name in collector.parts:
        if name in mine:
            collector.parts[name].load_state_dict(mine[name])
    if rank() == 0:
        for name, key in {collector.plugins[key].name: key for key in _large(collector)}.items():
            _warn_if_lost(name, key, saved)
    collector.roller.reset_options = unpack(mine["roller"]["reset_options"])  # they apply to new episodes too
    if len(saved) != world_size():
        return f"the checkpoint has {len(saved)} ranks and this run has {world_size()}"
    if bool(mine.get("queue")) != ("queue" in collector.parts):
        # Whole episodes reach the plug-ins as one stream, so totals that they keep for each stream no longer fit.
        return "data.whole_episodes has changed"
    try:
        collector.roller.load_state_dict(mine["roller"])
    except CannotRestore as problem:
        return str(problem)
    return None


def _warn_if_lost(name: str, key: str, saved: list[dict[str, Any]]) -> None:
    if key not in saved[0]:
        log.warning(f"The {name} starts empty: this checkpoint has none. In a run's folder, only last.ckpt holds it.")
    elif len(saved) != world_size():
        fate = "are dropped" if len(saved) > world_size() else "start empty"
        log.warning(f"Each rank has its own {name}, so those from rank {min(len(saved), world_size())} on {fate}.")
