"""The backward pass, gradient clipping and the optimiser step, as Lightning's automatic optimisation would do them."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_ppo.algorithms.rates import ScaledRate, base_of, with_plain_rates
from lit_ppo.core.types import Row
from lit_ppo.networks.layers import full_precision
from lit_ppo.support.errors import BadInput


class Optimization:
    """Accumulates, clips and steps, for any number of optimisers and schedulers.

    Each parameter group trains at its own rate times `model.learning_rate / reference`. The reference is the value that
    `model.learning_rate` had when the optimisers were made. So annealing and schedules scale the rates that a user gave
    the groups, rather than overwrite them.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.accumulated = model, 0
        self.monitors: dict[Any, tuple[str, bool]] = {}  # by scheduler: its metric, and whether that must exist
        self.saved_reference: float | None = None

    def take_monitors(self, made: Any) -> Any:
        """Remove and keep the schedulers' `monitor` entries, which Lightning ignores under manual optimisation."""
        if isinstance(made, list | tuple):
            return type(made)(map(self.take_monitors, made))
        if not isinstance(made, dict):
            return made
        made = {key: self.take_monitors(value) for key, value in made.items() if key != "reduce_on_plateau"}
        if monitor := made.pop("monitor", None):
            self.monitors[made.get("scheduler", made.get("lr_scheduler"))] = (monitor, made.pop("strict", True))
        return made

    def start(self) -> None:
        model = self.model
        self.reference = base_of(model.learning_rate) if self.saved_reference is None else self.saved_reference
        self.trainer, self.saved_reference, self.accumulated = model.trainer, None, 0
        self.optimizers = own if isinstance(own := model.optimizers(), list) else [own]
        self.scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self._clips_itself = _overrides(model, LightningModule, "configure_gradient_clipping")
        self._zeroes_itself = _overrides(model, LightningModule, "optimizer_zero_grad") or any(
            _overrides(own, Optimizer, "zero_grad") for own in self.trainer.optimizers
        )
        self._used: list[list[float]] = []  # the groups' rates at each step of this epoch

    def backward(self, loss: Tensor) -> None:
        model, trainer = self.model, self.trainer
        for optimizer in () if self.accumulated else trainer.optimizers:
            for callback in trainer.callbacks:
                callback.on_before_zero_grad(trainer, model, optimizer)
            model.on_before_zero_grad(optimizer)
            if self._zeroes_itself:
                model.optimizer_zero_grad(trainer.current_epoch, trainer.fit_loop.batch_idx, optimizer)
            else:  # the same as `zero_grad`, whose profiling hooks take ten times as long
                for weight in _weights(optimizer.param_groups):
                    weight.grad = None
        batches = trainer.accumulate_grad_batches
        with full_precision(loss.device):
            model.manual_backward(loss if batches == 1 else loss / batches)
        self.accumulated += 1

    def clip(self, max_norm: float | None) -> Tensor | None:
        """Clip all gradients as one vector, and return the unclipped norm. The Trainer's limit overrides `max_norm`."""
        limit, algorithm = self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm
        if self._clips_itself:
            self._clip_by_hook(limit, algorithm)
            return None
        if not (limit := limit or max_norm) or not (gradients := _gradients(self._groups())):
            return None
        norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))
        scale: Any = 1.0 if self.scaler is None else self.scaler.scale(torch.ones_like(norm))
        norm = norm if self.scaler is None else norm / scale
        if self.trainer.gradient_clip_val and algorithm == "value":
            for gradient in gradients:  # keep infs, so that the loss scaler skips the step
                gradient.copy_(gradient.clamp(-limit * scale, limit * scale).where(gradient.isfinite(), gradient))
        else:
            factor = (norm + 1e-6).reciprocal_().mul_(limit).clamp_(max=1.0)
            for gradient in gradients:
                gradient.mul_(factor)
        return norm if self.scaler is None else norm.nan_to_num(0.0, 0.0)

    def _clip_by_hook(self, limit: float | None, algorithm: str | None) -> None:
        """Call a subclass's `configure_gradient_clipping`, with any loss scale taken out of the gradients."""
        scaled, scale = ([], 1.0) if self.scaler is None else (_gradients(self._groups()), self.scaler.get_scale())
        if not all(gradient.isfinite().all() for gradient in scaled):
            return  # keep infs, so that the loss scaler skips the step
        for gradient in scaled:
            gradient.div_(scale)
        for optimizer in self.trainer.optimizers:
            self.model.configure_gradient_clipping(optimizer, limit, algorithm)
        for gradient in scaled:
            gradient.mul_(scale)

    def step(self) -> None:
        model, trainer, before = self.model, self.trainer, self.trainer.global_step
        if model.learning_rate != model.schedules.values.get("learning_rate", model.learning_rate):
            model.schedules.apply_values()  # a callback has set the rate in mid-epoch
        self.scale_rates()
        self._used.append([group["lr"] for group in self._groups()])
        scale = self.scaler and self.scaler.get_scale()
        for optimizer in self.optimizers:
            if self.scaler is not None:  # Lightning may change the loss scale after each optimiser
                if not (gradients := _gradients(optimizer.param_groups)):
                    continue
                for gradient in gradients if self.scaler.get_scale() != scale else ():
                    gradient.mul_(self.scaler.get_scale() / scale)
            with full_precision(model.device):
                model.optimizer_step(trainer.current_epoch, trainer.fit_loop.batch_idx, optimizer, lambda: None)
        # Lightning counts one step for each optimiser, but only those that are taken inside `training_step`.
        for _ in range(before + len(self.optimizers) - trainer.global_step):
            trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self.accumulated = 0
        self.step_schedulers("step", trainer.global_step // len(self.optimizers))

    def scale_rates(self) -> None:
        """Set each group's learning rate from its base rate and the current `model.learning_rate`."""
        now = float(self.model.learning_rate)
        for group in self._groups():
            base = base_of(group["lr"])
            group["lr"] = ScaledRate.of(now * (base / self.reference) if self.reference else base + now, base)

    def step_schedulers(self, interval: str, count: int) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if config.interval != interval or count % config.frequency:
                continue
            monitor, is_strict = self.monitors.get(config.scheduler, (None, True))
            logged = self.trainer.callback_metrics | self.model.epoch_log.row
            value = None if monitor is None else logged.get(monitor, ...)
            if (value is ... and is_strict) or (monitor is None and isinstance(config.scheduler, ReduceLROnPlateau)):
                raise BadInput(f"{type(config.scheduler).__name__} needs a monitor that is logged, not {monitor!r}.")
            if monitor is None or value not in (None, ...):
                for group in config.scheduler.optimizer.param_groups:
                    group["lr"] = base_of(group["lr"])
                self.model.lr_scheduler_step(config.scheduler, value)

    def used_rates(self) -> Row:
        """Return the first group's mean learning rate in this epoch, and each group's if they differ."""
        groups = self._groups()
        used, self._used = self._used or [[group["lr"] for group in groups]], []
        means = [fmean(rates) for rates in zip(*used, strict=False)]
        each = {
            f"ppo/learning_rate/{own.get('name', index)}": mean
            for index, (own, mean) in enumerate(zip(groups, means, strict=False))
        }
        return {"ppo/learning_rate": means[0], **(each if len(set(means)) > 1 else {})}

    def save_rates(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update({key: with_plain_rates(entry) for key, entry in checkpoint.items() if key != "data"})
        if checkpoint.get("optimizer_states"):
            checkpoint["reference_rate"] = self.reference

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]


def _overrides(instance: Any, base: type, method: str) -> bool:
    return getattr(type(instance), method) is not getattr(base, method)


def _weights(groups: list[dict[str, Any]]) -> Iterable[Tensor]:
    if len(groups) == 1:
        return groups[0]["params"]
    return {id(weight): weight for group in groups for weight in group["params"]}.values()  # optimisers may share some


def _gradients(groups: list[dict[str, Any]]) -> list[Tensor]:
    return [gradient for weight in _weights(groups) if (gradient := weight.grad) is not None]
