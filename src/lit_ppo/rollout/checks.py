"""Stopping at what an env should not have returned, before it can reach an action, a statistic or a weight."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lit_ppo.core.masks import MaskLayout
from lit_ppo.core.spaces import Arrays
from lit_ppo.envs.arrays import Array
from lit_ppo.envs.vector import Ending, Envs
from lit_ppo.support.errors import TrainingError


def check_finite(field: str, arrays: Arrays, step: int, envs: Sequence[int] | None = None) -> None:
    """`envs` says whose each row is, if not every env has one."""
    for name, array in arrays.items():
        if not _is_finite(array):
            index = tuple(np.argwhere(~np.isfinite(array.tolist()))[0].tolist())
            env, value = index[0] if envs is None else envs[index[0]], float(array[index])
            where = field if len(arrays) == 1 else f"{field} {name!r}"
            raise TrainingError(
                f"Env {env} returned {'NaN' if math.isnan(value) else value} in its {where} at step {step}."
            )


def check_rewards_finite(columns: dict[str, Tensor], first_step: int) -> None:
    """Check the reward and the info keys of [T, B] steps at once, since no action depends on them."""
    if not all(map(_is_finite, columns.values())):
        for step, rows in enumerate(zip(*columns.values(), strict=True), start=first_step):
            for name, row in zip(columns, rows, strict=True):
                check_finite(name, {"": row}, step)


def check_observation(envs: Envs, step: int) -> None:
    check_finite("observation", envs.obs, step)
    if stray := envs.observations.find_out_of_range(envs.obs, envs.arrays.convert):
        raise TrainingError(f"In env {stray[0]} at step {step}, the observation {stray[1]}.")


def check_last_observations(envs: Envs, ending: Ending, terminated: Array, step: int) -> None:
    """After a termination no network sees it, so it may be a state outside the space."""
    check_finite("last observation", ending.obs, step, ending.envs)
    cut = [row for row, is_over in enumerate(terminated[ending.envs].tolist()) if not is_over]
    obs = {name: part[cut] for name, part in ending.obs.items() if cut}
    if cut and (stray := envs.observations.find_out_of_range(obs, envs.arrays.convert)):
        raise TrainingError(f"In env {ending.envs[cut[stray[0]]]} at step {step}, the last observation {stray[1]}.")


def check_mask(layout: MaskLayout, mask: Array, step: int) -> None:
    if dead_end := layout.find_empty_mask(mask):
        env, part = dead_end
        raise TrainingError(f"Env {env} gave an action mask with no legal choice for {part!r} at step {step}.")


def _is_finite(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size
    return bool(array.isfinite().all())
