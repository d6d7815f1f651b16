"""Checks of what an env returns, made before it can reach an action, a statistic or a weight."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lit_ppo.envs.arrays import Array
from lit_ppo.envs.spaces.layout import Arrays
from lit_ppo.envs.spaces.masks import MaskLayout
from lit_ppo.envs.vector import Ending, Envs
from lit_ppo.support.errors import TrainingError


def check_finite(field: str, arrays: Arrays, step: int, envs: Sequence[int] | None = None) -> None:
    """Raise at the first NaN or inf. `envs` gives each row's env, if not every env has a row."""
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


def check_observation(envs: Envs, step: int, obs: Arrays) -> None:
    check_finite("observation", obs, step)
    if found := envs.observations.find_out_of_range(obs, envs.arrays.convert):
        raise TrainingError(f"In env {found[0]} at step {step}, the observation {found[1]}.")


def check_last_observations(envs: Envs, ending: Ending, terminated: Array, step: int) -> None:
    """Check the final observations. After a termination no network sees one, so it may be outside the space."""
    assert ending.obs is not None
    check_finite("last observation", ending.obs, step, ending.envs)
    if not envs.observations.has_ranges:
        return
    cut = [row for row, is_over in enumerate(terminated[ending.envs].tolist()) if not is_over]
    obs = {name: part[cut] for name, part in ending.obs.items() if cut}
    if cut and (found := envs.observations.find_out_of_range(obs, envs.arrays.convert)):
        raise TrainingError(f"In env {ending.envs[cut[found[0]]]} at step {step}, the last observation {found[1]}.")


def check_mask(layout: MaskLayout, mask: Array, step: int) -> None:
    if found := layout.find_empty_mask(mask):
        env, part = found
        raise TrainingError(f"Env {env} gave an action mask with no legal choice for {part!r} at step {step}.")


def _is_finite(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size
    return bool(array.isfinite().all())
