"""Keeping an observation's action mask when a wrapper, such as `FlattenObservation`, takes that entry away.

The mask is copied into the info just inside that wrapper.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorActionWrapper, VectorEnv

from lit_ppo.envs.infos import as_info
from lit_ppo.envs.layers import indices_of, layers_of
from lit_ppo.envs.spaces.masks import KEY, has_mask_entry

CANNOT_KEEP = "lit_ppo/cannot_keep_mask"  # in the metadata: the wrapper under which a hidden mask no longer fits


def keep_hidden_masks(env: Any) -> None:
    for index in indices_of(env):
        if len(layers := [*_wrappers_and_env(env, index)]) < 2:
            continue
        shows_mask = [any(map(has_mask_entry, _spaces(layer, "observation"))) for layer in layers]
        if not any(shows_mask) or shows_mask[0]:
            continue
        depth = shows_mask.index(True)
        pairs = pairwise(layers[: depth + 1])
        if remapper := next((outer for outer, inner in pairs if _changes_actions(outer, inner)), None):
            env.metadata = {**getattr(env, "metadata", {}), CANNOT_KEEP: type(remapper).__name__}
        else:
            _copy_masks_to_infos(layers[depth])


def _wrappers_and_env(env: Any, index: int) -> Iterator[Any]:
    """Stop at the env itself. What it makes of an env that it holds is its own affair."""
    for layer in layers_of(env, index):
        yield layer
        if getattr(layer, "unwrapped", layer) is layer and not isinstance(layer, SyncVectorEnv):
            return


def _spaces(layer: Any, kind: str) -> list[gym.Space]:
    """Return the observation or action space of one env, or those of all its agents."""
    space: Any = getattr(layer, f"single_{kind}_space" if isinstance(layer, VectorEnv) else f"{kind}_space", None)
    if isinstance(space, gym.Space):
        return [space]
    try:
        return [space(agent) for agent in layer.possible_agents]
    except (AttributeError, TypeError, KeyError):  # such an env is refused later, with the reason
        return []


def _changes_actions(outer: Any, inner: Any) -> bool:
    is_action_wrapper = isinstance(outer, gym.ActionWrapper | VectorActionWrapper)
    return is_action_wrapper or _spaces(outer, "action") != _spaces(inner, "action")


def _copy_masks_to_infos(layer: Any) -> None:
    for name in ("reset", "step"):
        method = getattr(layer, name)
        if hasattr(layer, "agent_iter"):
            setattr(layer, name, partial(_with_movers_mask, layer, method))
        else:
            setattr(layer, name, partial(_with_masks, hasattr(layer, "possible_agents"), method))


def _with_masks(is_by_agent: bool, method: Any, /, *args: Any, **kwargs: Any) -> tuple:
    obs, *others, info = method(*args, **kwargs)
    info = as_info(info)
    if is_by_agent:
        return obs, *others, {**info, **{agent: _with_mask(info.get(agent), seen) for agent, seen in obs.items()}}
    return obs, *others, _with_mask(info, obs)


def _with_movers_mask(game: Any, method: Any, /, *args: Any, **kwargs: Any) -> None:
    method(*args, **kwargs)
    mover = game.agent_selection
    if mover in game.agents and not (game.terminations.get(mover) or game.truncations.get(mover)):
        # A game may keep its infos from move to move, so the earlier mask is replaced.
        game.infos[mover] = {**as_info(game.infos.get(mover)), **_with_mask(None, game.observe(mover))}


def _with_mask(info: Any, obs: Any) -> dict[str, Any]:
    mask = {KEY: obs[KEY]} if isinstance(obs, Mapping) and KEY in obs else {}
    return {**mask, **as_info(info)}
