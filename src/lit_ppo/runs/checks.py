"""Checks of a fit's Trainer, and of what users' code does to a fit that is under way."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import BatchSizeFinder, LearningRateFinder
from pytorch_lightning.utilities import rank_zero_only

from lit_ppo.runs.internals import callbacks_of
from lit_ppo.seams import Plugin
from lit_ppo.support.errors import BadInput
from lit_ppo.support.user_state import PluginState

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule

# The datamodule's numbers and flags that a fit reads once, when it starts.
FIXED = ("num_envs", "rollout_steps", "passes", "num_minibatches", "minibatch_size", "chunk_length", "whole_episodes")
FIXED_FOR_TARGETS = ("gamma", "gae_lambda", "normalize_rewards", "sign_rewards", "normalize_advantages")

rank_zero_warning = rank_zero_only(logging.getLogger(__name__).warning)


def check_trainer(trainer: Trainer) -> None:
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise BadInput(f"trainer.precision must be 32-true, bf16-mixed or 16-mixed, not {trainer.precision}.")
    if any(isinstance(callback, BatchSizeFinder | LearningRateFinder) for callback in callbacks_of(trainer)):
        raise BadInput("Lightning's Tuner does not suit PPO, whose data change as it trains. Compare whole runs.")


def check_stepped(trainer: Trainer) -> None:
    """Catch a `training_step` that only returns its loss, which Lightning drops under manual optimisation."""
    if not trainer.global_step:
        raise BadInput("An epoch took no gradient step. A subclass should override loss, and not training_step.")


def check_plugin_weights(parts: Iterable[object]) -> None:
    for part in parts:
        if isinstance(part, PluginState) and isinstance(part.plugin, Plugin):  # a plain module has no setup
            part.check_weights()


def settings_of(data: "RolloutDataModule") -> dict[str, object]:
    return {key: getattr(data, key) for key in (*FIXED, *FIXED_FOR_TARGETS)}


def check_settings_unchanged(data: "RolloutDataModule", at_start: dict[str, object]) -> None:
    for key, value in settings_of(data).items():
        if value != at_start[key]:
            raise BadInput(
                f"data.{key} was changed during the fit, which reads it only at its start. To change it, pause the "
                "run and resume it with the new value."
            )
