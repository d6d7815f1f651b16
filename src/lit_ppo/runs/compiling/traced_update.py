"""The body of the compiled loop: `PPO.gradient_step` itself, with a stand-in for `Update` that can be traced."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call, grad

from lit_ppo.networks.layers import full_precision
from lit_ppo.rollout.minibatches import Stack
from lit_ppo.runs.compiling.graphs import repeat
from lit_ppo.runs.metrics import EpochLog
from lit_ppo.seams import Schedule
from lit_ppo.support.distributed import world_size
from lit_ppo.support.trees import map_tensors, row_of
from lit_ppo.types import AnyBatch, ReplayBatch, Tensors
from lit_ppo.update import clip_factor, total_norm

if TYPE_CHECKING:
    from lit_ppo.module import PPO

ADAM_KEYS = ("betas", "eps", "weight_decay", "decoupled_weight_decay")  # of a parameter group


class State(NamedTuple):
    """The tensors that the loop changes. Those of the model are by name, for the weights that the loss reaches."""

    weights: Tensors
    gradients: Tensors
    optimizer: dict[str, Tensors]  # each weight's state, such as Adam's two moving averages
    buffers: Tensors  # those that a step changes, and such weights as a target network's
    rate: Tensor  # [1]: `model.learning_rate`
    terms: Tensors  # [n], for each minibatch
    priorities: Tensor


class Settings(NamedTuple):
    """The optimisers' settings, for each weight. Those that change in a run are tensors, so as to need no new graph."""

    rules: list[Callable | None]  # an `UpdateRule`'s `update`, or None for Adam
    groups: list[dict]
    relative_rates: Tensor  # its group's base rate over the reference rate, as in `LearningRates`
    steps: list[Tensor]  # so far, for Adam's weights alone
    schedule: Schedule | None  # adapts the rate after each step
    attributes: list[str]  # the names of the model's, which torch 2.11 cannot list while it traces


class Caller(nn.Module):
    """Lets `functional_call` reach any method of the model."""

    def __init__(self, model: "PPO") -> None:
        super().__init__()
        self.model = model
        # Finding the tied tensors once is much quicker than having `functional_call` do so while it is traced.
        named = [*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)]
        firsts = {tensor: name for name, tensor in [*self.named_parameters(), *self.named_buffers()]}
        self._ties = {name: firsts[tensor] for name, tensor in named if firsts[tensor] != name}

    def call_with(self, tensors: Tensors, method: Callable[[AnyBatch], Tensor | None], batch: AnyBatch) -> Tensor:
        """Call the method while the model has these tensors in place of its own."""
        tied = {name: tensors[first] for name, first in self._ties.items() if first in tensors}
        return functional_call(self, tensors | tied, (method, batch), tie_weights=False)

    def forward(self, method: Callable[[AnyBatch], Tensor | None], batch: AnyBatch) -> Tensor | None:
        return method(batch)


def gradient_steps(
    caller: Caller, batches: Stack | ReplayBatch, state: State, settings: Settings, span: Tensor
) -> Tensor:
    """Train on the minibatches from `span[0]` up to `span[1]`."""
    start, stop = span
    corrections = _bias_corrections(settings, start, len(batches.divisors) if isinstance(batches, Stack) else 1)

    def step(index: Tensor, state: State) -> State:
        if isinstance(batches, Stack):
            batch: AnyBatch = batches.minibatch(index)
        else:
            batch = batches._replace(set_priorities=partial(_overwrite, state.priorities))
        log = EpochLog(index.device)
        log.row = caller.model.epoch_log.row
        log.start_step(batch, caller.model.policy, {})
        update = TracedUpdate(caller, state, settings, row_of(corrections, index), log)
        changes = {"epoch_log": log, "optimization": update, "learning_rate": state.rate[0]}
        model = _copy_with(caller.model, settings.attributes, changes)
        caller.call_with(state.weights | state.buffers, model.gradient_step, batch)

        terms = {name: log.terms[name].float() for name in state.terms}
        for name, term in terms.items():
            state.terms[name].index_copy_(0, index[None], term[None])
        if settings.schedule is not None:
            state.rate.copy_(settings.schedule.adapt(state.rate[0], _mean_over_ranks(terms)))
        return state

    for steps in settings.steps:
        steps.add_((stop - start).to(steps.device))
    return repeat(step, span, state)


class TracedUpdate:
    """Does one step's work of `Update`, for Adam, AdamW and any `UpdateRule`, without Lightning."""

    accumulated = 1
    is_due = True

    def __init__(self, caller: Caller, state: State, settings: Settings, corrections: Tensor, log: EpochLog) -> None:
        self.caller = caller
        self.state = state
        self.settings = settings
        self.corrections = corrections  # of Adam's bias, [weights, 2]
        self.log = log

    def differentiate(self, loss: Callable[[AnyBatch], Tensor], batch: AnyBatch) -> None:
        def loss_of(weights: Tensors) -> tuple:
            """All that the loss gives has to leave as a result."""
            priorities: list[Tensor] = []
            given = batch._replace(set_priorities=priorities.append) if isinstance(batch, ReplayBatch) else batch
            with self.log.recording_apart() as terms:
                return self.caller.call_with(weights, loss, given), (terms, priorities)

        state = self.state
        gradients, (terms, priorities) = grad(loss_of, has_aux=True)(map_tensors(Tensor.detach, state.weights))
        for name, gradient in zip(gradients, _averaged([*gradients.values()]), strict=True):
            state.weights[name].grad = state.gradients[name].copy_(gradient)
        self.log.record(terms)
        if isinstance(batch, ReplayBatch) and priorities:
            batch.set_priorities(priorities[-1])

    def clip(self, max_norm: float | Tensor | None) -> Tensor | None:
        if max_norm is None:
            return None
        gradients = [*self.state.gradients.values()]
        norm = total_norm(gradients)
        factor = clip_factor(norm, max_norm)
        for gradient in gradients:
            gradient.mul_(factor)
        return norm

    def step(self) -> set[Tensor]:
        state, settings = self.state, self.settings
        rates = (state.rate * settings.relative_rates).float()
        corrections = list(self.corrections)
        with full_precision(rates.device):
            for name, rule, group, rate in zip(state.weights, settings.rules, settings.groups, rates, strict=True):
                update = rule or partial(_adam, corrections.pop(0))
                update(state.weights[name], state.gradients[name], state.optimizer[name], group | {"lr": rate})
        return set(state.weights.values())

    def discard(self) -> None:
        """Do nothing, since gradients are never accumulated here."""


def _adam(correction: Tensor, weight: Tensor, gradient: Tensor, state: Tensors, group: dict) -> None:
    """Adam (Kingma and Ba 2015, algorithm 1), with weight decay as torch has it."""
    first, second = state["exp_avg"], state["exp_avg_sq"]
    beta1, beta2 = group["betas"]
    if group["weight_decay"] and group["decoupled_weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
    elif group["weight_decay"]:
        gradient = gradient + group["weight_decay"] * weight
    first.copy_(beta1 * first + (1 - beta1) * gradient)
    second.copy_(beta2 * second + (1 - beta2) * gradient.square())
    weight.sub_(group["lr"] * correction[0] * first / (second.sqrt() * correction[1] + group["eps"]))


def _bias_corrections(settings: Settings, start: Tensor, count: int) -> Tensor:
    """Return Adam's two factors, [count, weights, 2]. In the loop, they would be worked out again for each number."""
    device = start.device
    if not settings.steps:
        return torch.zeros(count, 0, 2, device=device)
    groups = [group for group, rule in zip(settings.groups, settings.rules, strict=True) if rule is None]
    steps = torch.stack(settings.steps).to(device) + torch.arange(1, count + 1, device=device)[:, None] - start
    betas = torch.tensor([group["betas"] for group in groups], dtype=torch.float64, device=device)
    first, second = (1 - betas ** steps.clamp(min=1)[..., None]).unbind(-1)
    return torch.stack([1 / first, second.rsqrt()], -1).float()


def _overwrite(kept: Tensor, new: Tensor) -> None:
    kept.copy_(new)


def _copy_with(model: "PPO", names: list[str], changes: dict[str, object]) -> "PPO":
    """Return a shallow copy, since a loop's body may not change an object from outside it."""
    copy = object.__new__(type(model))
    for name in names:
        copy.__dict__[name] = changes[name] if name in changes else model.__dict__[name]
    return copy


def _averaged(tensors: list[Tensor]) -> list[Tensor]:
    """Average over the ranks with one all-reduce. DDP's own hooks do not fire under `torch.func.grad`."""
    if world_size() == 1:
        return tensors
    joined = torch.cat([tensor.flatten() for tensor in tensors]) / world_size()
    dist.all_reduce(joined)
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _mean_over_ranks(terms: Tensors) -> Tensors:
    return {name: mean.double() for name, mean in zip(terms, _averaged([*terms.values()]), strict=True)}
