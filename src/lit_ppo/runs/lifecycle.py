"""The bookkeeping of a fit: building, schedules, logging and the end of the run.

An epoch's metrics are logged together, as one row of `metrics.csv`, so the code calls them its "row".
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
    Timer,
)

from lit_ppo.runs import checks, idle_features
from lit_ppo.runs.callbacks.evaluation import Evaluation, evaluation_of, update_rules
from lit_ppo.runs.compiling import compile_parts
from lit_ppo.runs.first_ratio import ActingMode
from lit_ppo.runs.loose_state import LooseState
from lit_ppo.runs.metrics import plugin_metrics, send_row, show_to_callbacks
from lit_ppo.support.distributed import gather, rank
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import has_float64
from lit_ppo.support.seeding import seed_globals
from lit_ppo.support.serialization import to_serializable
from lit_ppo.support.sharing import shareable
from lit_ppo.types import Batch, Row

if TYPE_CHECKING:
    from lit_ppo.module import PPO

LOOSE_STATE = "model.attributes"  # its name in a checkpoint
# The attribute that says whether each of these callbacks looks at its metric when an epoch ends.
CHECKS_AT_EPOCH_END = {EarlyStopping: "_check_on_train_epoch_end", ModelCheckpoint: "_save_on_train_epoch_end"}


class Lifecycle(Callback):
    """Runs as the Trainer's first callback, so that the others see this epoch's learning rates and metrics."""

    _evaluation: Any  # the `Evaluation` of this fit, or None

    def __init__(self) -> None:
        self._undo = ExitStack()  # puts back the settings that a fit changes
        self._has_unsent_row = False  # whether the loggers still wait for the last epoch's row
        self._acting_mode = ActingMode()
        self._error: Exception | None = None  # from a check, an evaluation or a video; raised once its epoch is saved

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        model.automatic_optimization = False
        checks.check_trainer(trainer)
        if (data := trainer.datamodule) is None:
            raise BadInput("PPO needs a RolloutDataModule: call trainer.fit(model, datamodule=...).")
        if hasattr(model, "policy") and model.policy.env_notes.hides_text:
            data.hide_text()
        data.open_envs()
        model.build(data.spec)
        if not has_float64(trainer.strategy.root_device):
            model.policy.float()
        if stage != "fit":
            return
        checks.enable_find_unused_parameters(trainer)
        data.connect(model, trainer)
        self._data_settings = checks.settings_of(data)
        self._change(trainer, "log_every_n_steps", 0)
        for callback in trainer.callbacks:
            if isinstance(callback, LearningRateMonitor):  # so that it logs after the rollout, at the row's env steps
                self._change(callback, "logging_interval", "step")
        self._epochs_between_evaluations = trainer.check_val_every_n_epoch or 1
        if type(model).validation_step.__module__.startswith("lit_ppo."):
            # Lightning would skip validation in an epoch that `target_kl` cuts short. `Evaluation` takes its place.
            self._change(trainer, "limit_val_batches", 0)
            self._change(trainer, "check_val_every_n_epoch", 1)

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        # Only now is it known whether this fit resumes a run, which goes on as it began.
        if not (trainer.datamodule.history.epochs or model.has_checked_settings):
            idle_features.check_settings(model, trainer.datamodule)
        trainer.should_stop |= trainer.datamodule.progress >= 1  # Lightning would give a finished run one more epoch
        model.optimization.start()
        self._undo.callback(self._acting_mode.restore)
        for entry in model.schedules.entries.values():
            self._undo.callback(entry.restore)
        if model.compiles:
            compile_parts(model, trainer.datamodule, self._undo)
        self._plan_evaluation(trainer, model)
        update_rules(trainer, model, trainer.datamodule)

    def on_train_start(self, trainer: Any, model: Any) -> None:
        if trainer.enable_autolog_hparams:  # Lightning would log them with their secrets
            settings = shareable(to_serializable({**trainer.datamodule.hparams, **model.hparams}))
            for logger in trainer.loggers:
                logger.log_hyperparams(settings)
                logger.save()
        # `GradientAccumulationScheduler` refuses manual optimisation in this hook, but `gradient_step` does accumulate.
        model.automatic_optimization = any(isinstance(own, GradientAccumulationScheduler) for own in trainer.callbacks)

    def on_train_epoch_start(self, trainer: Any, model: Any) -> None:
        model.automatic_optimization = False
        self._close_and_raise(trainer, model)
        data = trainer.datamodule
        if LOOSE_STATE not in data.collector.parts:  # only now have all callbacks set themselves up
            data.collector.parts[LOOSE_STATE] = LooseState(trainer, model, data)
        if data.start():
            self._clock = time.perf_counter()
        seed_globals(data.seed, rank(), data.history.epochs, 1)  # so that what callbacks draw survives a resume
        self._steps_before, self._batches = data.history.env_steps, 0
        model.epoch_log.clear(model.device)
        model.schedules.progress = min(data.progress, 1.0)  # the Trainer's `min_epochs` can outlast the run
        model.schedules.apply_values()
        model.optimization.rates.scale()
        if model.ewma is not None:
            model.ewma.start()

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        # Make callbacks that call the loggers directly do so once an epoch, with the env steps as the x axis.
        trainer.log_every_n_steps, self._batches = int(batch_idx == 0), batch_idx + 1
        if batch_idx == 0:
            trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.datamodule.history.env_steps
            model.schedules.apply_values()  # again, since a callback may have set a number
            checks.keep_own_buffers(trainer)
            self._acting_mode.start(model)
        if isinstance(batch, Batch) and batch.action:
            with trainer.precision_plugin.forward_context():
                self._acting_mode.see(model.policy.actor_critics[batch.step.team], batch)
        model.optimization.rates.scale()
        model.epoch_log.start_step(batch, model.policy, model.schedules.values)

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if isinstance(batch, Batch) and model.schedules.observers["step"]:
            model.schedules.observe("step", model.epoch_log.step_means())

    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        data, epoch_log = trainer.datamodule, model.epoch_log
        if self._batches == len(trainer.train_dataloader):
            trainer.train_dataloader.finish()
        model.apply_gradients()  # in case the Trainer cut the epoch short
        self._acting_mode.finish()
        checks.check_stepped(trainer)
        checks.check_plugin_weights(data.collector.parts.values())
        times = data.collector.times | {"time/update": time.perf_counter() - data.collector.rolled_at}
        checks.share_buffers(trainer, model)

        row = data.metrics() | epoch_log.checked_means(model, trainer.current_epoch + 1)
        row |= plugin_metrics([*model.plugins.values(), *data.collector.plugins.values()], model.policy)
        row |= model.optimization.rates.means() | epoch_log.scheduled(model.schedules)
        update_rules(trainer, model, data)
        if self._evaluation is not None:
            row |= self._evaluate(trainer, model, self._steps_before)
        for callback, flag in self._waiting:
            setattr(callback, flag, row["eval/return"] is not None)
        seconds, self._clock = (now := time.perf_counter()) - self._clock, now
        data.history.seconds += seconds
        speed = (data.history.env_steps - self._steps_before) / seconds
        epoch_log.row = row | {"time/seconds": data.history.seconds, "time/steps_per_second": speed} | times
        show_to_callbacks(trainer, epoch_log)
        model.optimization.rates.step_schedulers("epoch", trainer.current_epoch + 1)
        trainer.should_stop |= data.progress >= 1
        self._has_unsent_row = True

    def close_epoch(self, trainer: Any, model: Any) -> None:
        """Log the epoch's row, after all callbacks have seen it. If one has ended the run, evaluate first."""
        if self._has_unsent_row:
            self._has_unsent_row = False
            is_last = self._error is None and _is_finished(trainer)
            self._check_features(trainer, model, is_last)
            model.is_finished = is_last and self._error is None
            if model.is_finished and self._evaluation is not None and model.epoch_log.row["eval/return"] is None:
                model.epoch_log.row |= self._evaluate(trainer, model, steps_before=None)
                show_to_callbacks(trainer, model.epoch_log)
            send_row(trainer, model.epoch_log)

    def _check_features(self, trainer: Any, model: "PPO", is_last: bool) -> None:
        try:
            checks.check_settings_unchanged(trainer.datamodule, self._data_settings)
            idle_features.check_info_keys(model, trainer.datamodule, is_last)
            idle_features.check_episodes_end(model, trainer.datamodule, is_last)
        except BadInput as error:
            self._stop_after_saving(trainer, error)

    def _close_and_raise(self, trainer: Any, model: Any) -> None:
        self.close_epoch(trainer, model)
        if self._error is not None:
            raise self._error

    on_train_end = _close_and_raise  # type: ignore[assignment]

    @contextmanager
    def saving_first(self, trainer: Any, what: str) -> Iterator[None]:
        """If the block raises, stop the fit, and raise again once the epoch is saved. All ranks must raise together."""
        try:
            yield
        except Exception as error:
            where = f"The {what} at {trainer.datamodule.history.env_steps:,} steps failed."
            error.add_note(f"{where} Its epoch was logged first, and saved if the run saves, so no training is lost.")
            self._stop_after_saving(trainer, error)

    def _stop_after_saving(self, trainer: Trainer, error: Exception) -> None:
        self._error = self._error or error
        trainer.should_stop = True

    def teardown(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    on_exception = teardown

    def _evaluate(self, trainer: Any, model: Any, steps_before: int | None) -> Row:
        row: Row = dict.fromkeys(name for name in ("eval/return", *model.epoch_log.row) if name.startswith("eval/"))
        with self.saving_first(trainer, "evaluation"):
            return self._evaluation.row(trainer, model, steps_before) or row
        return row

    def _plan_evaluation(self, trainer: Any, model: Any) -> None:
        """Evaluate if the Trainer has an `Evaluation`, or if a callback or a scheduler monitors one of its metrics."""
        data, self._evaluation, self._waiting = trainer.datamodule, evaluation_of(trainer), []
        monitoring = [own for own in trainer.callbacks if str(getattr(own, "monitor", "")).startswith("eval/")]
        is_scheduled = any(name.startswith("eval/") for name, _ in model.optimization.rates.monitors.values())
        if self._evaluation is None and (monitoring or is_scheduled):
            epoch_steps = data.num_envs * data.rollout_steps * trainer.world_size
            self._evaluation = Evaluation(self._epochs_between_evaluations * epoch_steps)
        if self._evaluation is not None and self._evaluation.episodes:
            # Let these callbacks check only after an evaluation, so that their patience counts evaluations.
            flags = CHECKS_AT_EPOCH_END.items()
            self._waiting = [(own, flag) for own in monitoring for cls, flag in flags if isinstance(own, cls)]
            self._evaluation.is_monitored = len(monitoring) > len(self._waiting)
            for callback, flag in self._waiting:
                self._change(callback, flag, False)

    def _change(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute until the fit ends."""
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def lifecycle_of(trainer: Any) -> Lifecycle:
    return next(own for own in trainer.callbacks if isinstance(own, Lifecycle))


def close_epoch(trainer: Any) -> None:
    lifecycle_of(trainer).close_epoch(trainer, trainer.lightning_module)


def _is_finished(trainer: Any) -> bool:
    """Return whether the run is over, as after `EarlyStopping`, rather than paused by a signal or a time limit."""
    if not trainer.should_stop or trainer.datamodule.progress >= 1:
        return trainer.should_stop
    is_out_of_time = any(isinstance(own, Timer) and (own.time_remaining() or 1) < 0 for own in trainer.callbacks)
    return not any(gather(is_out_of_time or any(getattr(own, "pauses", False) for own in trainer.callbacks)))
