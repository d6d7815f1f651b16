"""The backward pass, gradient clipping and the optimiser step, as Lightning's automatic optimisation would do them."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lit_ppo.networks.layers import full_precision
from lit_ppo.runs.learning_rates import LearningRates


class Optimization:
    """Accumulates, clips and steps, for any number of optimisers."""

    def __init__(self, model: Any) -> None:
        self.model, self.rates, self.accumulated = model, LearningRates(model), 0

    def start(self) -> None:
        model = self.model
        self.trainer, self.accumulated = model.trainer, 0
        self.optimizers = own if isinstance(own := model.optimizers(), list) else [own]
        self.scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self._clips_itself = _overrides(model, LightningModule, "configure_gradient_clipping")
        self._zeroes_itself = _overrides(model, LightningModule, "optimizer_zero_grad") or any(
            _overrides(own, Optimizer, "zero_grad") for own in self.trainer.optimizers
        )
        self.rates.start()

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
        if not (limit := limit or max_norm) or not (gradients := _gradients(self.rates.groups())):
            return None
        norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))
        scale: Any = self._loss_scale()
        norm = norm if self.scaler is None else norm / scale
        if self.trainer.gradient_clip_val and algorithm == "value":
            for gradient in gradients:  # keep infs, so that the loss scaler skips the step
                gradient.copy_(gradient.clamp(-limit * scale, limit * scale).where(gradient.isfinite(), gradient))
        else:
            factor = (norm + 1e-6).reciprocal_().mul_(limit).clamp_(max=1.0)
            for gradient in gradients:
                gradient.mul_(factor)
        return norm if self.scaler is None else norm.nan_to_num(0.0, 0.0)

    def _loss_scale(self) -> Tensor | float:
        """Return it as a tensor, since the scaler's `get_scale` would wait for the device."""
        return 1.0 if self.scaler is None else self.scaler.scale(torch.ones((), device=self.model.device))

    def _clip_by_hook(self, limit: float | None, algorithm: str | None) -> None:
        """Call a subclass's `configure_gradient_clipping`, with any loss scale taken out of the gradients."""
        scaled, scale = [] if self.scaler is None else _gradients(self.rates.groups()), self._loss_scale()
        if scaled and not torch.stack([gradient.isfinite().all() for gradient in scaled]).all():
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
        self.rates.scale()
        self.rates.record()
        scale = self._loss_scale()
        for optimizer in self.optimizers:
            if self.scaler is not None:  # Lightning may change the loss scale after each optimiser
                if not (gradients := _gradients(optimizer.param_groups)):
                    continue
                if optimizer is not self.optimizers[0]:
                    change = self._loss_scale() / scale
                    for gradient in gradients:
                        gradient.mul_(change)
            with full_precision(model.device):
                model.optimizer_step(trainer.current_epoch, trainer.fit_loop.batch_idx, optimizer, lambda: None)
        # Lightning counts one step for each optimiser, but only those that are taken inside `training_step`.
        for _ in range(before + len(self.optimizers) - trainer.global_step):
            trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self.accumulated = 0
        self.rates.step_schedulers("step", trainer.global_step // len(self.optimizers))


def _overrides(instance: Any, base: type, method: str) -> bool:
    return getattr(type(instance), method) is not getattr(base, method)


def _weights(groups: list[dict[str, Any]]) -> Iterable[Tensor]:
    if len(groups) == 1:
        return groups[0]["params"]
    return {id(weight): weight for group in groups for weight in group["params"]}.values()  # optimisers may share some


def _gradients(groups: list[dict[str, Any]]) -> list[Tensor]:
    return [gradient for weight in _weights(groups) if (gradient := weight.grad) is not None]
