"""`model.compile`: the module's own `loss`, and its gradient, through `torch.compile`."""

import logging
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lit_ppo.core.types import AnyBatch, Batch, ReplayBatch, SourceBatch
from lit_ppo.support.errors import one_line

log = logging.getLogger(__name__)

LONGEST_CHUNK = 64  # a graph holds each step of a chunk, so compiling takes longer with each
ON_A_CPU = {"cpp_wrapper": True, "cpp.use_decompose_tanh": True}  # no Python between kernels, and a quicker tanh


class CompiledLoss:
    """Compiles once for each actor-critic, kind of batch and shape. What it cannot take, it names and runs eagerly.

    That choice never depends on when the process started, or a resumed run would round differently.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._graphs: dict[tuple, Callable[..., Any] | None] = {}

    @classmethod
    def of(cls, model: Any) -> "CompiledLoss | None":
        if model.trainer.world_size == 1 and model.device.type in ("cpu", "cuda"):
            return cls(model)
        if model.trainer.is_global_zero:
            reason = "DDP is not supported" if model.trainer.world_size > 1 else "it needs a CPU or a CUDA device"
            log.warning(f"model.compile cannot apply, so the updates run eagerly: {reason}.")
        return None

    def __call__(self, batch: AnyBatch) -> Tensor:
        # A replay that holds less than a batch gives another size at each epoch.
        is_fixed = not isinstance(batch, SourceBatch) and getattr(batch, "is_full", True)
        if not is_fixed or (graph := self._graph_for(batch)) is None:  # type: ignore[arg-type]
            return self.model.loss(batch)
        # Scheduled numbers go in as tensors. As floats they would be compiled in, and so again at every epoch.
        numbers = [(own, own.value) for key, own in self.model.schedules.entries.items() if key != "learning_rate"]
        try:
            for entry, value in numbers:
                entry.value = torch.full((), value, device=self.model.device)
            loss, priorities = graph(self.model, batch)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            self._give_up(batch, one_line(error).partition(" Hint:")[0][:200])  # type: ignore[arg-type]
            loss, priorities = None, []
        finally:
            for entry, value in numbers:
                entry.value = value
        if isinstance(batch, ReplayBatch) and priorities:
            batch.set_priorities(priorities[-1])
        return self.model.loss(batch) if loss is None else loss

    def _graph_for(self, batch: Batch | ReplayBatch) -> Callable[..., Any] | None:
        if (kind := _kind(batch)) in self._graphs:
            return self._graphs[kind]
        if batch.memory is not None and len(batch.step.first) > LONGEST_CHUNK:
            self._give_up(batch, f"data.chunk_length is above {LONGEST_CHUNK}.")
            return None
        log.info(f"Compiling the {_name(batch)}. That can take a minute or two, and is then cached.")
        options: Any = ON_A_CPU if self.model.device.type == "cpu" else None
        loss = FunctionType(_loss.__code__.replace(), globals())  # torch allows one code object only eight graphs
        return self._graphs.setdefault(kind, torch.compile(loss, fullgraph=True, dynamic=False, options=options))

    def _give_up(self, batch: Batch | ReplayBatch, reason: str) -> None:
        log.warning(f"model.compile cannot apply, so the {_name(batch)} run eagerly: {reason}")
        self._graphs[_kind(batch)] = None


def _loss(model: Any, batch: Any) -> tuple[Tensor, list[Tensor]]:
    """Return any new priorities beside the loss, since the replay cannot be part of a graph."""
    priorities: list[Tensor] = []
    batch = batch._replace(set_priorities=priorities.append) if isinstance(batch, ReplayBatch) else batch
    return model.loss(batch), priorities


def _kind(batch: Batch | ReplayBatch) -> tuple:
    """The replay's single steps are compiled even if the chunks of demonstrations are too long for it."""
    return type(batch), batch.step.team, len(batch.step.first) > LONGEST_CHUNK


def _name(batch: Batch | ReplayBatch) -> str:
    kind = "replay" if isinstance(batch, ReplayBatch) else "PPO"
    return f"{kind} updates of {batch.step.team}" if batch.step.team else f"{kind} updates"
