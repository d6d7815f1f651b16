"""The bookkeeping at each point of a fit: building, schedules, the epoch's row and the end of the run."""

import time
from contextlib import ExitStack
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LearningRateMonitor, Timer

from lit_ppo.core.types import Batch
from lit_ppo.runtime import checks
from lit_ppo.runtime.callbacks.evaluation import Evaluation, evaluation_of
from lit_ppo.runtime.compiling import CompiledLoss
from lit_ppo.runtime.metrics import plugin_metrics, send_row, show_to_callbacks
from lit_ppo.support.distributed import gather
from lit_ppo.support.errors import BadInput


class Lifecycle(Callback):
    """The Trainer's first callback, so that every other one sees this epoch's rates and this epoch's row."""

    def __init__(self) -> None:
        self._undo = ExitStack()  # puts back the settings that a fit changes
        self._is_open = False  # whether the epoch's row has yet to go to the loggers

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        model.automatic_optimization = False
        checks.check_trainer(trainer)
        if (data := trainer.datamodule) is None:
            raise BadInput("PPO needs a RolloutDataModule: call trainer.fit(model, datamodule=...).")
        data.open_envs()
        model.build(data.spec)
        if stage != "fit":
            return
        checks.warn_if_no_replay(model.sil, data)
        checks.enable_find_unused_parameters(trainer)
        data.connect(model, trainer)
        self._change(trainer, "log_every_n_steps", 0)
        for callback in trainer.callbacks:
            if isinstance(callback, LearningRateMonitor):  # so that it logs after the rollout, at the row's env steps
                self._change(callback, "logging_interval", "step")
        self._validates_every = trainer.check_val_every_n_epoch or 1
        if type(model).validation_step.__module__.startswith("lit_ppo."):
            # Lightning would skip validation in an epoch that the KL stop cuts short. `Evaluation` takes its place.
            for name, value in {"limit_val_batches": 0, "check_val_every_n_epoch": 1}.items():
                self._change(trainer, name, value)

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        data = trainer.datamodule
        trainer.should_stop |= data.progress >= 1  # Lightning would give a finished run one more epoch
        model.optimization.start()
        self._undo.callback(model.schedules.restore)
        model.compiled_loss = CompiledLoss.of(model) if model.compiles else None
        monitors = [getattr(own, "monitor", None) for own in trainer.callbacks]
        monitors += [monitor for monitor, _ in model.optimization.monitors.values()]
        self._evaluation = evaluation_of(trainer)
        if self._evaluation is None and any(str(name).startswith("eval/") for name in monitors):
            self._evaluation = Evaluation(
                self._validates_every * data.num_envs * data.rollout_steps * trainer.world_size
            )
            self._evaluation.is_monitored = True

    def on_train_epoch_start(self, trainer: Any, model: Any) -> None:
        self.close_epoch(trainer, model)
        data = trainer.datamodule
        if data.start():
            self._clock = time.perf_counter()
        self._steps_before, self._batches = data.history.env_steps, 0
        model.epoch_log.clear(model.device)
        model.schedules.progress = data.progress
        model.schedules.apply_values()
        model.optimization.scale_rates()
        if model.ewma is not None:
            model.ewma.start()

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        # Callbacks that write to the loggers by themselves then do so once an epoch, at its env steps.
        trainer.log_every_n_steps, self._batches = int(batch_idx == 0), batch_idx + 1
        if batch_idx == 0:
            trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.datamodule.history.env_steps
            model.schedules.apply_values()  # again, since a callback may have set a number
            checks.keep_own_buffers(trainer)
        model.optimization.scale_rates()
        model.epoch_log.start_step(batch, model.policy, model.schedules.values)

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if isinstance(batch, Batch) and model.schedules.observers["step"]:
            model.schedules.observe("step", model.epoch_log.step_means())

    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        data, epoch_log = trainer.datamodule, model.epoch_log
        if self._batches == len(trainer.train_dataloader):
            trainer.train_dataloader.finish()
        model.apply_gradients()  # in case the Trainer cut the epoch short
        checks.check_stepped(trainer)
        times = data.collector.times | {"time/update": time.perf_counter() - data.collector.rolled_at}
        checks.share_buffers(trainer, model)

        row = data.metrics() | epoch_log.checked_means(model, trainer.current_epoch + 1)
        row |= plugin_metrics([*model.plugins.values(), *data.collector.plugins.values()], model.policy)
        row |= model.optimization.used_rates() | epoch_log.scheduled(model.schedules)
        if self._evaluation is not None:
            row |= self._evaluation.row(trainer, model, self._steps_before)
        seconds, self._clock = (now := time.perf_counter()) - self._clock, now
        data.history.seconds += seconds
        speed = (data.history.env_steps - self._steps_before) / seconds
        epoch_log.row = row | {"time/seconds": data.history.seconds, "time/steps_per_second": speed} | times
        show_to_callbacks(trainer, epoch_log)
        model.optimization.step_schedulers("epoch", trainer.current_epoch + 1)
        trainer.should_stop |= data.progress >= 1
        self._is_open = True

    def close_epoch(self, trainer: Any, model: Any) -> None:
        """Log the epoch's row, once all callbacks have had their say. If one has ended the run, evaluate first."""
        if self._is_open:
            self._is_open = False
            model.is_finished = _is_finished(trainer)
            if model.is_finished and self._evaluation is not None and model.epoch_log.row["eval/return"] is None:
                model.epoch_log.row |= self._evaluation.row(trainer, model, steps_before=None)
                show_to_callbacks(trainer, model.epoch_log)
            send_row(trainer, model.epoch_log)

    on_train_end = close_epoch

    def teardown(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    on_exception = teardown

    def _change(self, owner: Any, name: str, value: Any) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def close_epoch(trainer: Any) -> None:
    next(own for own in trainer.callbacks if isinstance(own, Lifecycle)).close_epoch(trainer, trainer.lightning_module)


def _is_finished(trainer: Any) -> bool:
    """Tell a run that is over, as after `EarlyStopping`, from one that a signal or a time limit has paused."""
    if not trainer.should_stop or trainer.datamodule.progress >= 1:
        return trainer.should_stop
    is_late = any(isinstance(own, Timer) and (own.time_remaining() or 1) < 0 for own in trainer.callbacks)
    return not any(gather(is_late or any(getattr(own, "pauses", False) for own in trainer.callbacks)))
