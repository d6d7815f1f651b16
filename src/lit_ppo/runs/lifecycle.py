"""The bookkeeping of a fit: building, schedules, logging and the end of the run.

An epoch's metrics are logged together, as one row of `metrics.csv`, so the code calls them its "row".
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    LearningRateMonitor,
    Timer,
)

from lit_ppo.iteration import Yielded
from lit_ppo.networks.fine_tuning import hold_running_statistics, load_pretrained
from lit_ppo.rollout.minibatches import Stack
from lit_ppo.runs import idle_features, internals
from lit_ppo.runs.assemble import assemble, build_model
from lit_ppo.runs.callbacks.evaluation import Evaluation, evaluation_of, update_rules
from lit_ppo.runs.first_ratio import ActingMode
from lit_ppo.runs.internals import callbacks_of, data_of
from lit_ppo.runs.metrics import plugin_metrics
from lit_ppo.seams import Plugin
from lit_ppo.support.distributed import gather, rank
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import has_float64
from lit_ppo.support.seeding import seed_globals
from lit_ppo.support.sharing import shareable
from lit_ppo.support.trees import to_serializable
from lit_ppo.support.user_state import PluginState
from lit_ppo.types import Batch, EarlyEnd, Row

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO

# The datamodule's numbers and flags that a fit reads once, when it starts.
READ_ONCE = (
    "num_envs",
    "rollout_steps",
    "passes",
    "num_minibatches",
    "minibatch_size",
    "chunk_length",
    "whole_episodes",
    "gamma",
    "gae_lambda",
    "normalize_rewards",
    "sign_rewards",
    "reward_weight",
    "normalize_advantages",
)


class Lifecycle(Callback):
    """Runs as the Trainer's first callback, so that the others see this epoch's learning rates and metrics."""

    def __init__(self, model: "PPO", trainer: Trainer) -> None:
        self.model = model
        self.trainer = trainer
        self.is_finished = False  # whether the fit reached its end, rather than pausing
        self._undo = ExitStack()  # puts back the settings that a fit changes
        self._acting_mode = ActingMode()
        self._evaluation: Evaluation | None = None
        self._waiting: list[tuple[Callback, str]] = []  # callbacks that check only after an evaluation, by this flag
        self._has_unsent_row = False  # whether the loggers still wait for the last epoch's row
        self._error: Exception | None = None  # from a check, an evaluation or a video; raised once its epoch is saved

    @property
    def data(self) -> "RolloutDataModule":
        return data_of(self.trainer)

    # The start of a fit

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.model.automatic_optimization = False
        check_trainer(trainer)
        if self.data is None:
            raise BadInput("PPO needs a RolloutDataModule: call trainer.fit(model, datamodule=...).")
        self.build()
        if stage != "fit":
            return
        internals.enable_find_unused_parameters(trainer)
        self._change(trainer, "log_every_n_steps", 0)
        for callback in callbacks_of(trainer):
            if isinstance(callback, LearningRateMonitor):  # so that it logs after the rollout, at the row's env steps
                self._change(callback, "logging_interval", "step")
        self._epochs_between_evaluations = trainer.check_val_every_n_epoch or 1
        if type(self.model).validation_step.__module__.startswith("lit_ppo."):
            # Lightning would skip validation in an epoch that `target_kl` cuts short. `Evaluation` takes its place.
            self._change(trainer, "limit_val_batches", 0)
            self._change(trainer, "check_val_every_n_epoch", 1)

    def build(self) -> None:
        policy = build_model(self.model, self.data)
        if not has_float64(self.trainer.strategy.root_device):
            policy.float()
        if self.trainer.state.fn == "fit":
            policy.note_env(replace(policy.env_notes, mask_source=self.data.env_maker.mask_source))
            self.data.use_assembly(assemble(self.model, self.data, self.trainer))
            self._data_settings = {key: getattr(self.data, key) for key in READ_ONCE}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, data = self.model, self.data
        if not data.history.epochs:  # only now is it known whether this fit resumes a run, which goes on as it began
            model.check_settings(data)
            load_pretrained(model.policy)
        trainer.should_stop |= data.progress >= 1  # Lightning would give a finished run one more epoch
        model.start_updates()
        self._undo.callback(self._acting_mode.restore)
        self._undo.callback(model.schedules.restore)
        self._plan_evaluation()
        update_rules(trainer, model, data)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.enable_autolog_hparams:  # Lightning would log them with their secrets
            settings = shareable(to_serializable({**self.data.hparams, **self.model.hparams}))
            for logger in trainer.loggers:
                logger.log_hyperparams(settings)
                logger.save()
        # `GradientAccumulationScheduler` refuses manual optimisation in this hook, but `gradient_step` does accumulate.
        is_scheduled = any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks_of(trainer))
        self.model.automatic_optimization = is_scheduled

    # An epoch

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, data = self.model, self.data
        model.automatic_optimization = False
        self.close_epoch()  # the one before, unless a checkpoint has closed it
        if self._error is not None:
            raise self._error
        if data.start():  # only now have all callbacks set themselves up
            self._clock = time.perf_counter()
            model.policy.note_env(data.collector.env_notes())
        hold_running_statistics(model.policy, model.frozen_parts)
        seed_globals(data.history.seed, rank(), data.history.epochs, 1)  # so that what callbacks draw survives a resume
        self._steps_before = data.history.env_steps
        model.epoch_log.clear(model.device)
        model.schedules.start_epoch(data.progress)
        model.optimization.rates.scale()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Yielded, batch_idx: int
    ) -> None:
        model = self.model
        # Make callbacks that call the loggers directly do so once an epoch, with the env steps as the x axis.
        trainer.log_every_n_steps = int(batch_idx == 0)  # type: ignore[attr-defined]
        if batch_idx == 0:
            internals.set_logging_step(trainer, self.data.history.env_steps)
            internals.keep_own_buffers(trainer)
            model.policy.note_env(self.data.collector.env_notes())
            model.schedules.apply_values()  # again, since a callback may have set a number
            self._acting_mode.start(model)
        steps = batch.flat if isinstance(batch, Stack) else batch
        if isinstance(steps, Batch) and steps.action:
            policy = model.policy.actor_critics[steps.step.team]
            if self._acting_mode.needs_a_batch(policy):
                first = next(batch._replace(size=1).minibatches()) if isinstance(batch, Stack) else steps
                self._acting_mode.see(policy, first, trainer.precision_plugin.forward_context)
        model.optimization.rates.scale()
        if not isinstance(batch, EarlyEnd | Stack) and not model.compiler.takes(batch):  # a loop logs its own steps
            model.epoch_log.start_step(batch, model.policy, model.schedules.values)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Yielded, batch_idx: int
    ) -> None:
        if isinstance(batch, Batch) and self.model.schedules.observers["step"]:
            self.model.schedules.observe("step", self.model.epoch_log.step_means())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, data = self.model, self.data
        if trainer.fit_loop.epoch_loop.batch_progress.current.ready == len(trainer.train_dataloader):  # type: ignore[arg-type]
            trainer.train_dataloader.finish()  # type: ignore[union-attr]
        model.optimization.discard()
        self._acting_mode.finish()
        if not trainer.global_step:  # under manual optimisation, Lightning drops a loss that is only returned
            raise BadInput("An epoch took no gradient step. A subclass should override loss, and not training_step.")
        for part in data.rank_state.parts.values():
            if isinstance(part, PluginState) and isinstance(part.plugin, Plugin):  # a plain module has no setup
                part.check_weights()
        times = data.collector.times | {"time/update": time.perf_counter() - data.collector.finished_at}
        self._share_buffers()

        row = data.metrics() | model.epoch_log.checked_means(model, trainer.current_epoch + 1)
        row |= plugin_metrics([*model.plugins.values(), *data.source_plugins.values()], model.policy)
        row |= model.optimization.rates.means() | model.epoch_log.scheduled(model.schedules)
        update_rules(trainer, model, data)
        row |= self._evaluate(self._steps_before)
        for callback, flag in self._waiting:
            setattr(callback, flag, row["eval/return"] is not None)
        model.epoch_log.show(trainer, row | self._speed() | times)
        model.optimization.rates.after_epoch()
        trainer.should_stop |= data.progress >= 1
        self._has_unsent_row = True

    def close_epoch(self) -> None:
        """Log the epoch's row, after all callbacks have seen it. If one has ended the run, evaluate first."""
        if not self._has_unsent_row:
            return
        self._has_unsent_row = False
        epoch_log = self.model.epoch_log
        is_last = self._error is None and self._is_over()
        try:
            for key in (key for key in READ_ONCE if getattr(self.data, key) != self._data_settings[key]):
                raise BadInput(
                    f"data.{key} was changed during the fit, which reads it only at its start. To change it, pause the "
                    "run and resume it with the new value."
                )
            idle_features.check_info_keys(self.model, self.data, is_last)
            idle_features.check_episodes_end(self.model, self.data, is_last)
        except BadInput as error:
            self._stop_after_saving(error)
        self.is_finished = is_last and self._error is None
        if self.is_finished and self._evaluation is not None and epoch_log.row["eval/return"] is None:
            epoch_log.show(self.trainer, epoch_log.row | self._evaluate(steps_before=None))
        epoch_log.send(self.trainer)

    @contextmanager
    def saving_first(self, what: str) -> Iterator[None]:
        """If the block raises, stop the fit, and raise again once the epoch is saved. All ranks must raise together."""
        try:
            yield
        except Exception as error:
            where = f"The {what} at {self.data.history.env_steps:,} steps failed."
            error.add_note(f"{where} Its epoch was logged first, and saved if the run saves, so no training is lost.")
            self._stop_after_saving(error)

    # The end of a fit

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close_epoch()
        if self._error is not None:
            raise self._error

    def teardown(self, *_: object, **__: object) -> None:
        self._undo.close()

    on_exception = teardown

    def _stop_after_saving(self, error: Exception) -> None:
        self._error = self._error or error
        self.trainer.should_stop = True

    def _is_over(self) -> bool:
        """Return whether the run is over, as after `EarlyStopping`, rather than paused by a signal or a time limit."""
        if not self.trainer.should_stop or self.data.progress >= 1:
            return self.trainer.should_stop
        callbacks = callbacks_of(self.trainer)
        is_out_of_time = any((timer.time_remaining() or 1) < 0 for timer in callbacks if isinstance(timer, Timer))
        return not any(gather(is_out_of_time or any(getattr(callback, "pauses", False) for callback in callbacks)))

    def _share_buffers(self) -> None:
        """Copy rank 0's buffers to every rank, since only those are saved. Plug-ins' are saved for each rank."""
        if self.trainer.world_size > 1:
            per_rank = {id(buffer) for plugin in self.model.plugins.values() for buffer in plugin.buffers()}
            buffers = [buffer for buffer in self.model.buffers() if id(buffer) not in per_rank]
            firsts = self.trainer.strategy.broadcast([buffer.cpu() for buffer in buffers])
            for buffer, first in zip(buffers, firsts, strict=True):
                buffer.copy_(first)

    def _speed(self) -> Row:
        history = self.data.history
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        history.add_seconds(seconds)
        steps = history.env_steps - self._steps_before
        return {"time/seconds": history.seconds, "time/steps_per_second": steps / seconds}

    def _evaluate(self, steps_before: int | None) -> Row:
        """Return the evaluation's columns, which are empty if none is due."""
        if self._evaluation is None:
            return {}
        names = ("eval/return", *self.model.epoch_log.row)
        empty: Row = dict.fromkeys(name for name in names if name.startswith("eval/"))
        with self.saving_first("evaluation"):
            return self._evaluation.row(self.trainer, self.model, steps_before, self._is_monitored) or empty
        return empty

    def _plan_evaluation(self) -> None:
        """Evaluate if the Trainer has an `Evaluation`, or if a callback or a scheduler monitors one of its metrics."""
        callbacks = callbacks_of(self.trainer)
        monitoring = [callback for callback in callbacks if str(getattr(callback, "monitor", "")).startswith("eval/")]
        is_scheduled = any(name.startswith("eval/") for name, _ in self.model.optimization.rates.monitors.values())
        self._evaluation = evaluation_of(self.trainer)
        if self._evaluation is None and (monitoring or is_scheduled):
            epoch_steps = self.data.num_envs * self.data.rollout_steps * self.trainer.world_size
            self._evaluation = Evaluation(self._epochs_between_evaluations * epoch_steps)
        if self._evaluation is not None and self._evaluation.episodes:
            # Let these callbacks check only after an evaluation, so that their patience counts evaluations.
            flags = internals.CHECKS_AT_EPOCH_END.items()
            self._waiting = [
                (callback, flag) for callback in monitoring for cls, flag in flags if isinstance(callback, cls)
            ]
            for callback, flag in self._waiting:
                self._change(callback, flag, False)
        self._is_monitored = len(monitoring) > len(self._waiting)  # another would raise before its metric is logged

    def _change(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of Lightning's until the fit ends."""
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def check_trainer(trainer: Trainer) -> None:
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise BadInput(f"trainer.precision must be 32-true, bf16-mixed or 16-mixed, not {trainer.precision}.")
    if any(isinstance(callback, BatchSizeFinder | LearningRateFinder) for callback in callbacks_of(trainer)):
        raise BadInput("Lightning's Tuner does not suit PPO, whose data change as it trains. Compare whole runs.")


def lifecycle_of(trainer: Trainer) -> Lifecycle:
    return next(callback for callback in callbacks_of(trainer) if isinstance(callback, Lifecycle))
