"""From a loss to its gradients, and from those to new weights. Both ways here give the same bits."""

from functools import reduce
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam

from lit_ppo.networks.layers import full_precision

Gradients = list[dict[Tensor, Tensor]]  # for each of the optimiser's groups, by weight. Unused weights have none

HOOKS = ("on_before_backward", "manual_backward", "backward", "on_after_backward", "on_before_optimizer_step")


class ThroughLightning:
    """For any optimiser, any number of ranks, and Lightning's hooks."""

    def __init__(self, model: Any) -> None:
        self.model, self.optimizer = model, model.optimizers()

    def gradients(self, loss: Tensor) -> Gradients:
        self.optimizer.zero_grad()
        with full_precision(loss.device):
            self.model.manual_backward(loss)
        groups = (group["params"] for group in self.optimizer.param_groups)
        return [{weight: weight.grad for weight in group if weight.grad is not None} for group in groups]

    def apply(self, gradients: Gradients) -> None:
        for group in gradients:
            for weight, gradient in group.items():
                weight.grad = gradient
        with full_precision(self.model.device):
            self.optimizer.step()


class Direct:
    """Adam in one process, without the layers that take a quarter of a small step's time. It can also be compiled.

    It works on the optimiser's own state.
    """

    def __init__(self, model: Any) -> None:
        self.optimizer = model.optimizers()
        self.groups = self.optimizer.param_groups
        self.weights = [[weight for weight in group["params"] if weight.requires_grad] for group in self.groups]
        self.all_weights = [weight for weights in self.weights for weight in weights]
        self.states = {
            weight: _state(self.optimizer.state[weight], weight, group)
            for group, weights in zip(self.groups, self.weights, strict=True)
            for weight in weights
        }
        self._one = torch.ones((), device=model.device)
        self.rates: Any = None  # as a tensor, for a graph

    def gradients(self, loss: Tensor) -> Gradients:
        with full_precision(loss.device):
            found = iter(torch.autograd.grad(loss, self.all_weights, allow_unused=True))
        return [
            {weight: _laid_out_as(weight, own) for weight in weights if (own := next(found)) is not None}
            for weights in self.weights
        ]

    @torch.no_grad()
    def apply(self, gradients: Gradients) -> None:
        for index, (group, own) in enumerate(zip(self.groups, gradients, strict=True)):
            if not own:
                continue
            steps, means, squares, *largest = map(list, zip(*[self.states[weight] for weight in own], strict=True))
            tensors = (list(own), list(own.values()), means, squares, largest[0] if largest else [], steps)
            settings = {key: group[key] for key in ("eps", "weight_decay", "amsgrad", "maximize")}
            settings["beta1"], settings["beta2"] = group["betas"]
            is_decoupled = group["decoupled_weight_decay"]
            if torch.compiler.is_compiling():
                adam(*tensors, foreach=False, lr=self.rates[index], decoupled_weight_decay=is_decoupled, **settings)
            else:  # all that `optimizer.step` comes down to
                torch._foreach_add_(steps, self._one, alpha=1.0)
                (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(*tensors, lr=group["lr"], **settings)
        if not torch.compiler.is_compiling():
            for weights, own in zip(self.weights, gradients, strict=True):
                for weight in weights:
                    weight.grad = own.get(weight)  # for callbacks that look
            self.count_step()

    def count_step(self) -> None:
        """Lightning counts `global_step` in these two, which `optimizer.step` would have called."""
        self.optimizer._on_before_step()
        self.optimizer._on_after_step()


def trainable(optimizer: Optimizer) -> list[int]:
    """The ids of its groups, and of the weights that it trains."""
    groups = optimizer.param_groups
    return [*map(id, groups), *(id(weight) for group in groups for weight in group["params"] if weight.requires_grad)]


def descent_for(model: Any) -> Direct | ThroughLightning:
    return ThroughLightning(model) if needs_lightning(model) else Direct(model)


def needs_lightning(model: Any) -> str | None:
    """Why, if it does."""
    trainer, optimizer = model.trainer, model.trainer.optimizers[0]
    if trainer.world_size > 1 or trainer.strategy.model is not model:
        return "DDP averages the gradients"
    if type(optimizer) not in (Adam, AdamW) or not all(group["fused"] for group in optimizer.param_groups):
        return "model.optimizer is not a fused Adam or AdamW"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimiser's hooks have to be called"
    for owner, base in ((model, LightningModule), *((callback, Callback) for callback in trainer.callbacks)):
        for hook in HOOKS:
            if hasattr(base, hook) and getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook):
                return f"{type(owner).__name__}.{hook} has to be called"
    return None


def clip_gradients(gradients: Gradients, max_norm: float) -> tuple[Gradients, Tensor]:
    """Each group on its own, as `clip_grad_norm_` would, but sooner. Also gives the largest norm from before."""
    clipped, norms = [], []
    for group in gradients:
        if own := list(group.values()):
            norms.append(_norm(own))
            own = list(torch._foreach_mul(own, (max_norm / (norms[-1] + 1e-6)).clamp_(max=1.0)))
        clipped.append(dict(zip(group, own, strict=True)))
    return clipped, reduce(torch.maximum, norms)


def _norm(parts: list[Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.stack([part.norm() for part in parts]).norm()
    return torch.linalg.vector_norm(torch._utils._flatten_dense_tensors(parts))


def _laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    """Fused Adam walks through both in the order of their memory."""
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)


def _state(state: dict[str, Tensor], weight: Tensor, group: dict[str, Any]) -> list[Tensor]:
    """As Adam would make it at the weight's first step, unless it was loaded."""
    names = ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"])
    step = state.setdefault("step", weight.new_zeros(()))
    return [step, *(state.setdefault(name, torch.zeros_like(weight)) for name in names)]
