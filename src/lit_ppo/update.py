"""From a loss to new weights: the backward pass, clipping, and the optimisers' step.

`PPO.gradient_step` calls these. They run Lightning's hooks as its automatic optimisation would, for any number of
optimisers. The `_scaler` lines are for 16-bit floats, whose loss Lightning multiplies by a large scale.
In a compiled loop, `runs/compiling/traced_update.py` takes this class's place, unless you edit the class.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lit_ppo.networks.layers import full_precision
from lit_ppo.runs.internals import callbacks_of
from lit_ppo.runs.learning_rates import LearningRates
from lit_ppo.types import AnyBatch


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Return the norm of all gradients as one vector."""
    return torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))


def clip_factor(norm: Tensor, max_norm: float | Tensor) -> Tensor:
    """Return what to multiply the gradients by, so that their norm is at most `max_norm`."""
    return (norm + 1e-6).reciprocal().mul(max_norm).clamp(max=1.0)


class Update:
    """Accumulates, clips and steps during one fit."""

    def __init__(self, model: LightningModule, rates: LearningRates) -> None:
        self.model = model
        self.rates = rates  # anneals and schedules the learning rates
        self.trainer = model.trainer
        self.accumulated = 0  # backward passes since the last step
        optimizers = model.optimizers()
        self._optimizers = optimizers if isinstance(optimizers, list) else [optimizers]  # in Lightning's wrappers
        self._scaler: torch.GradScaler | None = getattr(self.trainer.precision_plugin, "scaler", None)
        self._has_own_clipping = _overrides(model, LightningModule, "configure_gradient_clipping")
        self._has_own_zeroing = _overrides(model, LightningModule, "optimizer_zero_grad") or any(
            _overrides(optimizer, Optimizer, "zero_grad") for optimizer in self.trainer.optimizers
        )

    @property
    def is_due(self) -> bool:
        """Whether enough gradients have been accumulated, or the Trainer allows this epoch no further batch."""
        if self.accumulated >= self.trainer.accumulate_grad_batches:
            return True
        return self.trainer.fit_loop.batch_idx + 1 == self.trainer.num_training_batches

    def differentiate(self, loss: Callable[[AnyBatch], Tensor], batch: AnyBatch) -> None:
        """Add the gradient of `loss(batch)` to the weights'."""
        with self.rates.schedules.as_tensors():
            value = loss(batch)
        self.backward(value)

    def backward(self, loss: Tensor) -> None:
        if not self.accumulated:
            self._zero_gradients()
        batches = self.trainer.accumulate_grad_batches
        with full_precision(loss.device):
            self.model.manual_backward(loss if batches == 1 else loss / batches)
        self.accumulated += 1

    def clip(self, max_norm: float | None) -> Tensor | None:
        """Clip all gradients as one vector, and return the unclipped norm. The Trainer's limit overrides `max_norm`."""
        if self._has_own_clipping:
            self._clip_by_hook()
            return None
        limit = self.trainer.gradient_clip_val or max_norm
        gradients = _gradients(self.trainer.optimizers)
        if not (limit and gradients):
            return None
        norm = total_norm(gradients)
        if self._scaler is not None:
            norm = norm / self._loss_scale()
        if self.trainer.gradient_clip_val and self.trainer.gradient_clip_algorithm == "value":
            bound = limit * self._loss_scale()
            for gradient in gradients:  # keep infs, so that the loss scaler skips the step
                gradient.copy_(gradient.clamp(-bound, bound).where(gradient.isfinite(), gradient))
        else:
            factor = clip_factor(norm, limit)
            for gradient in gradients:
                gradient.mul_(factor)
        return norm if self._scaler is None else norm.nan_to_num(0.0, 0.0)

    def step(self) -> set[Tensor]:
        """Step every optimiser, and return the weights that have a gradient. The others, as of an idle team, stay."""
        self.rates.before_step()
        scale = None if self._scaler is None else self._loss_scale()
        for optimizer in self._optimizers:
            if scale is not None:
                if not (gradients := _gradients([optimizer.optimizer])):
                    continue
                if optimizer is not self._optimizers[0]:  # Lightning may change the scale after each optimiser
                    change = self._loss_scale() / scale
                    for gradient in gradients:
                        gradient.mul_(change)
            with full_precision(self.model.device):
                batch_index = self.trainer.fit_loop.batch_idx
                self.model.optimizer_step(self.trainer.current_epoch, batch_index, optimizer, lambda: None)
        self.accumulated = 0
        self.rates.after_step()
        return {weight for weight in _weights(self.trainer.optimizers) if weight.grad is not None}

    def discard(self) -> None:
        """Have the next backward pass start from no gradient."""
        self.accumulated = 0

    def _zero_gradients(self) -> None:
        trainer, model = self.trainer, self.model
        for optimizer in trainer.optimizers:
            for callback in callbacks_of(trainer):
                callback.on_before_zero_grad(trainer, model, optimizer)
            model.on_before_zero_grad(optimizer)
            if self._has_own_zeroing:
                model.optimizer_zero_grad(trainer.current_epoch, trainer.fit_loop.batch_idx, optimizer)
            else:  # the same as `zero_grad`, whose profiling hooks take ten times as long
                for weight in _weights([optimizer]):
                    weight.grad = None

    def _clip_by_hook(self) -> None:
        """Call a subclass's `configure_gradient_clipping`, with any loss scale taken out of the gradients."""
        trainer = self.trainer
        scaled = [] if self._scaler is None else _gradients(trainer.optimizers)
        if scaled and not torch.stack([gradient.isfinite().all() for gradient in scaled]).all():
            return  # keep infs, so that the loss scaler skips the step
        scale = self._loss_scale()
        for gradient in scaled:
            gradient.div_(scale)
        for optimizer in trainer.optimizers:
            self.model.configure_gradient_clipping(
                optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            )
        for gradient in scaled:
            gradient.mul_(scale)

    def _loss_scale(self) -> Tensor:
        """Return it as a tensor, since the scaler's `get_scale` would wait for the device."""
        one = torch.ones((), device=self.model.device)
        return one if self._scaler is None else self._scaler.scale(one)


def _overrides(instance: object, base: type, method: str) -> bool:
    return getattr(type(instance), method) is not getattr(base, method)


def _weights(optimizers: Iterable[Optimizer]) -> Iterable[Tensor]:
    groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    if len(groups) == 1:
        return groups[0]
    return {id(weight): weight for group in groups for weight in group}.values()  # optimisers may share some


def _gradients(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [gradient for weight in _weights(optimizers) if (gradient := weight.grad) is not None]
