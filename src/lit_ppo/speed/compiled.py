"""`model.compile`: the module's own `gradient_step` as one graph, from the batch to the new weights."""

import logging
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lit_ppo.batch import Batch, ReplayBatch
from lit_ppo.descent import needs_lightning
from lit_ppo.errors import one_line

log = logging.getLogger(__name__)

LONGEST_CHUNK = 64  # a graph holds each step of a chunk, so compiling takes longer with each
ON_A_CPU = {"cpp_wrapper": True, "cpp.use_decompose_tanh": True}  # no Python between kernels, and a quicker tanh
ON_A_GPU = {"triton.cudagraphs": True}


class CompiledStep:
    """Compiles once for each team, kind of batch and shape. What it cannot take, it names and runs eagerly.

    That choice never depends on when the process started, or a resumed run would round differently.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.descent = model, model.descent
        self._graphs: dict[tuple[type, str], Callable[..., Any] | None] = {}
        self._rates: list[float] = []
        self.descent.rates = torch.zeros(len(self.descent.groups), device=model.device)
        for state in self.descent.states.values():
            for tensor in state:
                torch._dynamo.mark_static_address(tensor)  # or a CUDA graph could not change it in place
        torch._dynamo.config.trace_autograd_ops = True

    @classmethod
    def of(cls, model: Any) -> "CompiledStep | None":
        if (reason := _obstacle(model)) is None:
            return cls(model)
        if model.trainer.is_global_zero:
            log.warning(f"model.compile cannot apply, so the updates run eagerly: {reason}.")
        return None

    def start_epoch(self) -> None:
        """The schedules become tensors. As numbers they would be compiled in, and so again at every epoch."""
        self.model.remaining = torch.tensor(self.model.remaining, device=self.model.device)

    def __call__(self, batch: Batch | ReplayBatch) -> None:
        # A replay that holds less than a batch gives another size at each epoch.
        graph = None if isinstance(batch, ReplayBatch) and not batch.is_full else self._graph_for(batch)
        if graph is None:
            return self.model.gradient_step(batch)
        if (rates := [group["lr"] for group in self.descent.groups]) != self._rates:
            self._rates = rates
            self.descent.rates.copy_(torch.tensor(rates))
        try:
            torch.compiler.cudagraph_mark_step_begin()
            priorities = graph(self.model, batch)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            self._give_up(batch, one_line(error).partition(" Hint:")[0][:200])  # it failed before it changed anything
            return self.model.gradient_step(batch)
        self.descent.count_step()
        if self.descent.rates.is_cuda:  # a CUDA graph writes its next results over these
            self.model.epoch_log.record({name: term.clone() for name, term in self.model.epoch_log.terms.items()})
        if isinstance(batch, ReplayBatch) and priorities:
            batch.set_priorities(priorities[-1])

    def _graph_for(self, batch: Batch | ReplayBatch) -> Callable[..., Any] | None:
        if (kind := (type(batch), batch.step.team)) in self._graphs:
            return self._graphs[kind]
        if batch.memory is not None and len(batch.step.first) > LONGEST_CHUNK:
            self._give_up(batch, f"data.chunk_length is above {LONGEST_CHUNK}.")
            return None
        log.info(f"Compiling the {_name(batch)}. That can take a minute or two, and is then cached.")
        options: dict[str, Any] = ON_A_GPU if self.descent.rates.is_cuda else ON_A_CPU
        # torch allows one code object eight graphs in all, so each kind gets a copy.
        step = FunctionType(_step.__code__.replace(), globals())
        options = options | {"guard_filter_fn": _worth_checking}
        return self._graphs.setdefault(kind, torch.compile(step, fullgraph=True, dynamic=False, options=options))

    def _give_up(self, batch: Batch | ReplayBatch, reason: str) -> None:
        log.warning(f"model.compile cannot apply, so the {_name(batch)} run eagerly: {reason}")
        self._graphs[type(batch), batch.step.team] = None


def _step(model: Any, batch: Any) -> list[Tensor]:
    """Gives any new priorities, since the replay is no part of a graph."""
    priorities: list[Tensor] = []
    model.gradient_step(batch._replace(set_priorities=priorities.append) if isinstance(batch, ReplayBatch) else batch)
    return priorities


def _worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Before each call torch checks all that the graph rests on, which takes a third as long as a small graph does.

    The model's structure stays as it is during a fit. The batch may differ, and a callback may change a setting.
    """
    settings = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH")
    return [
        guard.name.startswith("batch")
        or "epoch_log" in guard.name
        or (guard.guard_type in settings and "descent" not in guard.name)
        for guard in guards
    ]


def _name(batch: Batch | ReplayBatch) -> str:
    kind = "replay" if isinstance(batch, ReplayBatch) else "PPO"
    return f"{kind} updates of {batch.step.team}" if batch.step.team else f"{kind} updates"


def _obstacle(model: Any) -> str | None:
    if model.device.type not in ("cpu", "cuda"):
        return f"it needs a CPU or a CUDA device, not {model.device.type}"
    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        return f"torch {torch.__version__} cannot put a backward pass in the same graph"
    return needs_lightning(model)
