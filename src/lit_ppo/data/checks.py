"""Stopping at what an env should not have returned, before it can reach an action, a statistic or a weight."""

import numpy as np

from lit_ppo.envs.vector import Envs, Outcome
from lit_ppo.errors import TrainingError
from lit_ppo.masks import MaskLayout
from lit_ppo.spaces import Arrays


def check_finite(field: str, arrays: Arrays, step: int, envs: np.ndarray | None = None) -> None:
    """`envs` says whose each row is, if not every env has one."""
    for name, array in arrays.items():
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            index = tuple(np.argwhere(~np.isfinite(array))[0])
            env = index[0] if envs is None else envs[index[0]]
            where = field if len(arrays) == 1 else f"{field} {name!r}"
            value = "NaN" if np.isnan(array[index]) else array[index]
            raise TrainingError(f"Env {env} returned {value} in its {where} at step {step}.")


def check_observation(envs: Envs, step: int) -> None:
    check_finite("observation", envs.obs, step)
    if stray := envs.observations.stray(envs.obs):
        raise TrainingError(f"In env {stray[0]} at step {step}, the observation {stray[1]}.")


def check_last_observations(envs: Envs, outcome: Outcome, step: int) -> None:
    """After a termination no network sees it, so it may be a state outside the space."""
    check_finite("last observation", outcome.ended_obs, step, outcome.ended)
    cut = ~outcome.terminated[outcome.ended]
    if cut.any() and (stray := envs.observations.stray({name: part[cut] for name, part in outcome.ended_obs.items()})):
        raise TrainingError(f"In env {outcome.ended[cut][stray[0]]} at step {step}, the last observation {stray[1]}.")


def check_mask(layout: MaskLayout, mask: np.ndarray, step: int) -> None:
    if dead_end := layout.dead_end(mask):
        env, part = dead_end
        raise TrainingError(f"Env {env} gave an action mask with no legal choice for {part!r} at step {step}.")
