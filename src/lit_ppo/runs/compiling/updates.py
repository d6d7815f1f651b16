"""The updates as one compiled loop: checking it against the eager steps, running it, and counting its steps."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_ppo.algorithms.schedules import base_of
from lit_ppo.rollout.minibatches import Stack
from lit_ppo.runs import internals
from lit_ppo.runs.compiling.checking import TrainingSnapshot, are_close
from lit_ppo.runs.compiling.graphs import unshared
from lit_ppo.runs.compiling.parts import DISAGREES, KEEPS_CHANGING, Part, explain
from lit_ppo.runs.compiling.traced_update import ADAM_KEYS, Caller, Settings, State, gradient_steps
from lit_ppo.seams import UpdateRule
from lit_ppo.support.distributed import gather
from lit_ppo.types import Batch, ReplayBatch, Tensors

if TYPE_CHECKING:
    from lit_ppo.module import PPO

Batches = Stack | ReplayBatch
CHECKED_STEPS = 2  # after many more, rounding alone would have led the compiled and the eager steps apart


class UpdateLoop:
    """Trains one team on batches of one form. Every rank must make the same calls, and all take the same path."""

    def __init__(self, model: "PPO", part: Part, form: Hashable) -> None:
        self.model = model
        self.part = part
        self.form = form
        self._caller = Caller(model)
        # What the eager steps have shown:
        self._gradients: Tensors = {}  # by the name of each weight that gets one
        self._buffers: list[str] = []  # the names of the model's other tensors that a step changes
        self._terms: list[str] = []  # the names that a step records
        self._priorities = torch.zeros(0)

    def train(self, batches: Batches) -> None:
        size = batches.size if isinstance(batches, Stack) else 1
        done = 0
        while done < size and not self.part.given_up:
            stop = done + 1 if self.model.schedules.needs_python_at_each_step else size
            if self._run(batches, done, stop):
                done = stop
            else:
                done = self._build(batches, done, min(done + CHECKED_STEPS, stop))
        self._run_eagerly(batches, done, size)

    def _run(self, batches: Batches, start: int, stop: int) -> bool:
        """Train with the graph, if it fits on every rank."""
        graph = self.part.graphs.get(self.form)
        self.model.optimization.rates.refresh()
        self.model.zero_grad()
        with self._arguments(batches, start, stop) as arguments:
            if not all(gather(graph is not None and graph.trace.fits(*arguments))) or graph is None:
                return False
            graph.run(*arguments)
        _, _, state, *_ = arguments
        for name, weight in state.weights.items():
            weight.grad = state.gradients[name]
        self._keep_books(batches, {name: values[start:stop] for name, values in state.terms.items()})
        internals.count_steps(self.model.trainer, (stop - start) * len(self.model.trainer.optimizers))
        internals.count_batches(self.model.trainer, _uncounted(start, stop))
        return True

    def _keep_books(self, batches: Batches, terms: Tensors) -> None:
        """Tell the log, the schedules and the replay what the eager steps would have."""
        model = self.model
        size = len(terms[self._terms[0]])
        is_observed = isinstance(batches, Stack) and bool(model.schedules.observers["step"])
        at_once = 1 if is_observed else size
        for first in range(0, size, at_once):
            kind = batches.flat if isinstance(batches, Stack) else batches
            model.epoch_log.start_step(kind, model.policy, model.schedules.values, at_once)
            model.epoch_log.record_steps({name: values[first : first + at_once] for name, values in terms.items()})
            model.optimization.rates.before_step(at_once)
            if is_observed:
                model.schedules.observe("step", model.epoch_log.step_means())
        if isinstance(batches, ReplayBatch) and self._priorities.numel():
            batches.set_priorities(self._priorities.clone())

    def _run_eagerly(self, batches: Batches, start: int, stop: int) -> None:
        model = self.model
        for index, batch in zip(range(start, stop), _each(batches, start), strict=False):
            internals.count_batches(model.trainer, _uncounted(index, index + 1))
            model.epoch_log.start_step(batch, model.policy, model.schedules.values)
            model.gradient_step(batch)
            if isinstance(batch, Batch) and model.schedules.observers["step"]:
                model.schedules.observe("step", model.epoch_log.step_means())

    def _build(self, batches: Batches, start: int, stop: int) -> int:
        """Take some steps eagerly, and compile the loop. Undo them if it gives the same. Return how far training is."""
        model = self.model
        priorities: list[Tensor] = []  # the replay must not see those that are undone
        trial = batches if isinstance(batches, Stack) else batches._replace(set_priorities=priorities.append)
        before = TrainingSnapshot(model)
        self._run_eagerly(trial, start, stop)
        eager = TrainingSnapshot(model)

        named = self._named_tensors()
        self._gradients = {name: part.grad.clone() for name, part in named.items() if part.grad is not None}
        self._buffers = [name for name, part in named.items() if part.grad is None and before.has_changed(part)]
        self._terms = [*model.epoch_log.terms]
        self._priorities = torch.zeros_like(priorities[-1]) if priorities else torch.zeros(0)

        for fault in self._faults(trial, start, stop, before, eager):
            if reason := next(filter(None, gather(fault)), ""):
                self.part.give_up(reason)
                eager.restore()
                if priorities and isinstance(batches, ReplayBatch):
                    batches.set_priorities(priorities[-1])
                return stop
        before.restore()
        return start

    def _faults(
        self, batches: Batches, start: int, stop: int, before: TrainingSnapshot, eager: TrainingSnapshot
    ) -> Iterator[str]:
        """Compile the loop and try it. After each trial, yield why it cannot be used, or else an empty text."""
        # The loop runs on a shallow copy of the model, and so would lose a new value of one of its attributes.
        yield next((f"a step sets self.{name}." for name in eager.attributes_set_since(before)), "")

        before.restore()
        with self._arguments(batches, start, stop) as arguments:
            self.part.build(self.form, gradient_steps, arguments, is_loop=True)
        yield self.part.given_up

        eager.restore()  # which changes `global_step`
        with self._arguments(batches, start, stop) as arguments:
            fits = self.part.graphs[self.form].trace.fits(*arguments)
        yield "" if fits else KEEPS_CHANGING

        before.restore()
        try:
            has_run = self._run(batches, start, stop)
        except Exception as error:
            yield explain(error)
            return
        compiled = TrainingSnapshot(self.model)
        is_alike = has_run and are_close(compiled.first_terms(before), eager.first_terms(before))
        yield "" if is_alike and compiled.agrees(eager, before) else DISAGREES

    @contextmanager
    def _arguments(self, batches: Batches, start: int, stop: int) -> Iterator[tuple]:
        """Give the arguments of `gradient_steps`, in the context that it is traced and run in."""
        if isinstance(batches, Stack):
            given: Batches = batches._replace(size=0)
        else:
            given = batches._replace(set_priorities=_ignore, is_last=False)
        span = torch.tensor([start, stop], device=self.part.device)
        with torch.no_grad(), self.model.schedules.as_tensors():
            yield self._caller, unshared(given), *self._state(batches), span

    def _state(self, batches: Batches) -> tuple[State, Settings]:
        model, device = self.model, self.part.device
        count = len(batches.divisors) if isinstance(batches, Stack) else 1
        rate = torch.tensor([float(model.learning_rate)], dtype=torch.float64, device=device)
        terms = {name: torch.zeros(count, device=device) for name in self._terms}
        named = self._named_tensors()
        reached = {named[name]: name for name in self._gradients if name in named}
        buffers = {name: named[name] for name in self._buffers if name in named}
        state = State({}, {}, {}, buffers, rate, terms, self._priorities)
        rules, groups, relative_rates, steps = [], [], [], []
        for optimizer in model.trainer.optimizers:
            rule = optimizer if isinstance(optimizer, UpdateRule) else None
            for group in optimizer.param_groups:
                keys = [key for key in group if key not in ("params", "lr")] if rule else ADAM_KEYS
                settings = {key: group[key] for key in keys}
                relative_rate = base_of(group["lr"]) / model.optimization.rates.reference
                for weight in filter(reached.__contains__, group["params"]):
                    name = reached[weight]
                    state.weights[name] = weight
                    state.gradients[name] = self._gradients[name]
                    if rule:
                        state.optimizer[name] = rule.state_of(weight)
                    else:
                        state.optimizer[name] = dict(_adam_state(optimizer, group, weight))
                        steps.append(state.optimizer[name].pop("step"))
                    rules.append(rule.update if rule else None)
                    groups.append(settings)
                    relative_rates.append(relative_rate)
        schedule = model.schedules.adapting if isinstance(batches, Stack) else None
        return state, Settings(rules, groups, rate.new_tensor(relative_rates), steps, schedule, list(vars(model)))

    def _named_tensors(self) -> Tensors:
        return dict([*self._caller.named_parameters(), *self._caller.named_buffers()])


def _each(batches: Batches, start: int) -> Iterator[Batch | ReplayBatch]:
    return batches.minibatches(start) if isinstance(batches, Stack) else iter([batches])


def _uncounted(start: int, stop: int) -> int:
    """Return how many of these minibatches Lightning has not counted. It counts the stack as the first."""
    return stop - max(start, 1)


def _adam_state(optimizer: Optimizer, group: dict, weight: Tensor) -> Tensors:
    """Start it as Adam does, if a callback has cleared it."""
    state = optimizer.state[weight]
    if not state:
        step = torch.zeros((), device=weight.device if group["fused"] or group["capturable"] else "cpu")
        state.update(step=step, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    return state


def _ignore(priorities: Tensor) -> None:
    """Do nothing, since the loop gives the priorities as a result."""
