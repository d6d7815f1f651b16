"""Finding an env's action masks, also where a wrapper hides them or they are not in the flat form.

If a wrapper such as `FlattenObservation` takes the entry away, the mask is copied into the info just inside it.

Jumanji's tasks have two other forms, for integer actions. Each number of an integer Box has a row of the mask, as with
several agents: it is a MultiDiscrete, of the same values. Or the mask has an axis for each number, as for a square of a
board: the action is one choice among all combinations.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Tuple
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorActionWrapper, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from lit_ppo.envs.arrays import Array, any_of, arrays_of
from lit_ppo.envs.infos import Info, as_info, info_of
from lit_ppo.envs.inspection import (
    AnyEnv,
    GymEnv,
    abilities_of,
    indices_of,
    is_for_scoring,
    layers_of,
    note,
    replace_method,
    space_of,
)
from lit_ppo.envs.spaces.masks import MASK_KEY, MASK_METHOD, MASK_SOURCE_KEY, MaskLayout, mask_entry
from lit_ppo.support.errors import BadInput

if TYPE_CHECKING:
    from pettingzoo import AECEnv

CANNOT_KEEP = "lit_ppo/cannot_keep_mask"  # in the metadata: the wrapper under which a hidden mask no longer fits


class VectorMasks:
    """Reads masks from an `action_masks()` method, the info or the observation."""

    def __init__(self, vector: VectorEnv, action_space: Space) -> None:
        self.layout = MaskLayout(action_space, vector.metadata.get(MASK_SOURCE_KEY))
        is_adapted = abilities_of(vector).has_separate_envs
        self.method = _find_method(vector) if self.layout.applies and not is_adapted else None
        self._entry = None if is_adapted else mask_entry(vector.single_observation_space)
        self.was_left_out = False  # whether an env has given no mask at some step

    def read(self, obs: Any, info: Info, needed: Array) -> Array | None:
        """Return [B, size], or None without masks. Envs that gave none, or are not `needed`, allow everything."""
        if not self.layout.applies:
            return None
        if self.method is None and self._entry is None:
            if not self.was_left_out and (has_mask := info.get(f"_{MASK_KEY}", MASK_KEY in info)) is not True:
                self.was_left_out = any_of(needed & ~arrays_of(needed).convert(has_mask, bool))
            if MASK_KEY not in info:
                return None
        masks = {} if self.method is None else {"method": self.method()}
        if (given := info.get(MASK_KEY)) is not None:
            is_nested = isinstance(given, Mapping)
            masks["info"] = [info_of(given, index) for index in range(len(needed))] if is_nested else given
        if isinstance(self._entry, Dict | Tuple):
            masks["observation"] = list(iterate(batch_space(self._entry, len(needed)), obs[MASK_KEY]))
        elif self._entry is not None:
            masks["observation"] = obs[MASK_KEY]
        if given is None or f"_{MASK_KEY}" not in info:
            return self.layout.one_of(masks, partial(self._rows, needed))
        # Only some envs may have a mask in the info. Each of the two results is all true in the other's rows.
        in_info = arrays_of(needed).convert(info[f"_{MASK_KEY}"], bool)
        rows = self.layout.one_of(masks, partial(self._rows, needed & in_info))
        del masks["info"]
        if not masks:
            return rows
        others = self.layout.one_of(masks, partial(self._rows, needed & ~in_info))
        return rows if others is None or rows is None else rows & others

    def _rows(self, needed: Array, masks: Any) -> Array:
        arrays = arrays_of(needed)
        is_stacked = isinstance(masks, np.ndarray | Tensor) and masks.dtype != object
        if is_stacked and masks.shape[:1] == needed.shape and not any_of(~needed):
            return self.layout.rows(arrays.convert(masks, None))
        rows: Any = arrays.full((len(needed), self.layout.size), True, bool)
        if is_stacked and any_of(needed):
            rows[needed] = self.layout.rows(arrays.convert(masks, None)[needed])
        else:
            for index in arrays.library.where(needed)[0].tolist():
                rows[index] = arrays.convert(self.layout.row(masks[index]), bool)
        return rows


def _find_method(vector: VectorEnv) -> Callable[[], Any] | None:
    """Return the mask method of the vector env or its wrappers, or else one that calls each env's."""
    while not hasattr(vector, MASK_METHOD) and isinstance(vector, VectorWrapper):
        vector = vector.env
    if hasattr(vector, MASK_METHOD):
        return getattr(vector, MASK_METHOD)
    if isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and all(vector.call("has_wrapper_attr", MASK_METHOD)):
        return partial(vector.call, MASK_METHOD)
    return None


def keep_hidden_masks(env: AnyEnv) -> None:
    for index in indices_of(env):
        if len(layers := [*_wrappers_and_env(env, index)]) < 2:
            continue
        shows_mask = [any(mask_entry(space) is not None for space in _spaces(layer, "observation")) for layer in layers]
        if not any(shows_mask) or shows_mask[0]:
            continue
        depth = shows_mask.index(True)
        pairs = pairwise(layers[: depth + 1])
        if remapper := next((outer for outer, inner in pairs if _changes_actions(outer, inner)), None):
            note(env, CANNOT_KEEP, type(remapper).__name__)
        else:
            with_masks = _with_movers_mask if hasattr(layer := layers[depth], "agent_iter") else _with_masks
            for name in ("reset", "step"):
                replace_method(layer, name, partial(with_masks, layer, getattr(layer, name)))


def _wrappers_and_env(env: AnyEnv, index: int) -> Iterator[AnyEnv]:
    """Stop at the env itself. What it makes of an env that it holds is its own affair."""
    for layer in layers_of(env, index):
        yield layer
        if getattr(layer, "unwrapped", layer) is layer and not isinstance(layer, SyncVectorEnv):
            return


def _spaces(layer: AnyEnv, kind: str) -> list[gym.Space]:
    """Return the observation or action space of one env, or those of all its agents."""
    if (space := space_of(layer, kind)) is not None:
        return [space]
    try:
        return list(map(getattr(layer, f"{kind}_space"), getattr(layer, "possible_agents", ())))
    except (AttributeError, TypeError, KeyError):  # such an env is refused later, with the reason
        return []


def _changes_actions(outer: AnyEnv, inner: AnyEnv) -> bool:
    return isinstance(outer, gym.ActionWrapper | VectorActionWrapper) or _spaces(outer, "action") != _spaces(
        inner, "action"
    )


def _with_masks(env: AnyEnv, method: Callable, /, *args: Any, **kwargs: Any) -> tuple:
    obs, *others, info = method(*args, **kwargs)
    info = as_info(info)
    if hasattr(env, "possible_agents"):
        return obs, *others, {**info, **{agent: _with_mask(info.get(agent), seen) for agent, seen in obs.items()}}
    return obs, *others, _with_mask(info, obs)


def _with_movers_mask(game: "AECEnv", method: Callable, /, *args: Any, **kwargs: Any) -> None:
    method(*args, **kwargs)
    mover = game.agent_selection
    if mover in game.agents and not (game.terminations.get(mover) or game.truncations.get(mover)):
        # A game may keep its infos from move to move, so the earlier mask is replaced.
        game.infos[mover] = {**as_info(game.infos.get(mover)), **_with_mask(None, game.observe(mover))}


def _with_mask(info: Info | None, obs: Any) -> Info:
    mask = {MASK_KEY: obs[MASK_KEY]} if isinstance(obs, Mapping) and MASK_KEY in obs else {}
    return {**mask, **as_info(info)}


def with_masked_choices(env: AnyEnv) -> AnyEnv:
    """Give the env the discrete action space that its mask is for, if its own is not that."""
    # Look inside the wrappers too, since one that flattens the observation passes its mask on.
    entries = (mask_entry(space_of(layer, "observation")) for layer in layers_of(env))
    shape = next((entry.shape for entry in entries if entry is not None), None)
    if shape is None or (found := _choices(space_of(env, "action"), shape)) is None:
        return env
    space, to_env = found
    if isinstance(env, VectorEnv):
        return gym.wrappers.vector.TransformAction(env, to_env, single_action_space=space)
    return gym.wrappers.TransformAction(env, to_env, space)


def _choices(action: Space | None, shape: tuple[int, ...]) -> tuple[Space, Callable[[Array], Array]] | None:
    """Return the discrete space that the mask is for, and the way back to the env's own actions."""
    if isinstance(action, Box) and action.low.dtype.kind in "iu":
        lowest = action.low.astype(int)
        counts = action.high.astype(int) - lowest + 1
    elif isinstance(action, MultiDiscrete):
        lowest, counts = action.start, action.nvec
    else:
        return None
    sizes = counts.ravel().tolist()
    has_rows = shape in ((sum(sizes),), (*counts.shape, max(sizes))) and math.prod(shape) == sum(sizes)
    has_axes = len(sizes) > 1 and shape == tuple(sizes)
    if isinstance(action, MultiDiscrete) and (math.prod(shape) == sum(sizes) or not has_axes):
        return None
    if has_rows and has_axes:
        raise BadInput(
            f"data.env: its {MASK_KEY} of shape {shape} may have a row or an axis for each number of the action. "
            "Make the action space MultiDiscrete([2, 2]) for the first, or Discrete(4) for the second."
        )
    if has_rows:
        return MultiDiscrete(counts, start=lowest), partial(_in_dtype_of, action)
    return (Discrete(math.prod(sizes)), partial(_combination, action, lowest.ravel(), sizes)) if has_axes else None


def _in_dtype_of(space: Space, action: Array) -> Array:
    return arrays_of(action).convert(action, space.dtype)


def _combination(space: Space, lowest: np.ndarray, sizes: list[int], choice: Array) -> Array:
    """Return the numbers that one env's choice stands for, or those of a batch."""
    arrays = arrays_of(choice)
    places = arrays.library.stack(arrays.library.unravel_index(choice, sizes), -1) + arrays.convert(lowest, int)
    return arrays.convert(places.reshape(*np.shape(choice), *space.shape or ()), space.dtype)


def check_no_mask_is_lost(env: GymEnv) -> None:
    """Refuse an env that has given no mask, if it has one that `keep_hidden_masks` could not pass on."""
    if CANNOT_KEEP in (env.metadata or ()) and not is_for_scoring(env):
        raise BadInput(
            f"A wrapper hides the observation's {MASK_KEY}, and {env.metadata[CANNOT_KEEP]} changes the actions that "
            f'it is for. Give the mask of the new actions in info["{MASK_KEY}"], or take that wrapper out of '
            "data.wrappers."
        )
