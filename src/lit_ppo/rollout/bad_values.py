"""Checks of what an env returns, made before it can reach an action, a statistic or a weight."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from lit_ppo.envs.arrays import Array
from lit_ppo.envs.stepper import Ending, Stepper
from lit_ppo.support.errors import TrainingError


def check_finite(field: str, arrays: Mapping[str, Array], step: int, envs: Sequence[int] | None = None) -> None:
    """Raise at the first NaN or inf. `envs` gives each row's env, if not every env has a row."""
    for name, array in arrays.items():
        if not _is_finite(array):
            index = tuple(np.argwhere(~np.isfinite(array.tolist()))[0].tolist())
            env = index[0] if envs is None else envs[index[0]]
            value = float(array[index])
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


def check_observation(stepper: Stepper, obs: Mapping[str, Array], step: int) -> None:
    check_finite("observation", obs, step)
    if found := stepper.observations.find_out_of_range(obs, stepper.arrays.convert):
        row, fault = found
        raise TrainingError(f"In env {row} at step {step}, the observation {fault}.")


def check_last_observations(stepper: Stepper, ending: Ending | None, terminated: Array, step: int) -> None:
    """Check the final observations. After a termination no network sees one, so it may be outside the space."""
    if ending is None:
        return
    check_finite("last observation", ending.obs, step, ending.envs)
    cut = ending.of(~terminated) if stepper.observations.ranges else None
    if cut is not None and (found := stepper.observations.find_out_of_range(cut.obs, stepper.arrays.convert)):
        row, fault = found
        raise TrainingError(f"In env {cut.envs[row]} at step {step}, the last observation {fault}.")


def check_mask(stepper: Stepper, mask: Array | None, step: int) -> None:
    if mask is not None and (found := stepper.masks.layout.find_empty_mask(mask)):
        env, part = found
        raise TrainingError(f"Env {env} gave an action mask with no legal choice for {part!r} at step {step}.")


def _is_finite(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size
    return bool(array.isfinite().all())
