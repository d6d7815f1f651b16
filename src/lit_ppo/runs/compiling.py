"""`model.compile`: acting, the advantages and the loss, each as it is written, through `torch.compile`."""

import logging
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor

from lit_ppo.algorithms.returns import GAE
from lit_ppo.rollout.tensor_roller import TensorRoller
from lit_ppo.support.errors import one_line
from lit_ppo.support.trees import map_tensors
from lit_ppo.types import AnyBatch, ReplayBatch, SourceBatch

log = logging.getLogger(__name__)

# A graph holds each step of a loop over time, so compiling takes longer with each.
LONGEST_CHUNK, LONGEST_ROLLOUT = 64, 128
OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"cpp_wrapper": True, "cpp.use_decompose_tanh": True},  # no Python between kernels, and a quicker tanh
    "cuda": {"triton.cudagraphs": True},
}


def compile_parts(model: Any, data: Any, undo: ExitStack) -> None:
    """Give each part its compiled call. Whether one is used never depends on when the process started, or a resumed run
    would round differently."""
    if model.device.type not in OPTIONS:
        rank_zero_only(log.warning)("model.compile needs a CPU or a CUDA device, so all runs eagerly.")
        return
    model.compiled_act, model.compiled_loss = Compiled(model, "acting"), CompiledLoss(model)
    undo.callback(vars(model).update, compiled_act=None, compiled_loss=None)
    if isinstance(roller := data.collector.roller, TensorRoller):
        roller.call = Compiled(model, "the env's steps")
    for team, targets in model.targets.items():
        compiled = Compiled(model, _of(team, "the advantages"))
        if type(model.estimator).forward is not GAE.forward and data.rollout_steps > LONGEST_ROLLOUT:
            compiled.give_up(f"model.estimator may loop over the steps, and there are over {LONGEST_ROLLOUT}.")
        shape = (data.rollout_steps, data.num_envs * data.spec.streams[team][1])
        targets.call = partial(_if_shaped, shape, compiled)
    for weight in model.parameters() if uses_cuda_graphs(model) else ():
        if weight.requires_grad:
            undo.callback(weight.register_hook(_copy_gradient).remove)


def uses_cuda_graphs(model: Any) -> bool:
    """A CUDA graph overwrites its outputs and gradients when any graph next runs, so they have to be copied."""
    return model.device.type == "cuda"


def _copy_gradient(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone()  # a graph may give None for a weight that it does not use


class Compiled:
    """Acts like `operator.call`, but compiles the call. If that fails, it says why, and from then on runs eagerly."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name, self._is_announced, self._copies = model, name, False, uses_cuda_graphs(model)
        self._scheduled = [entry for key, entry in model.schedules.entries.items() if key != "learning_rate"]
        # Scheduled numbers go in as tensors, since a float would be compiled in. A CUDA graph is recorded again for
        # each new address, so the tensors stay put.
        self._tensors = [torch.zeros((), device=model.device) for _ in self._scheduled]
        self._numbers: list[float] = []  # what they hold
        call = FunctionType(_call.__code__.replace(), globals())  # torch allows one code object only eight graphs
        options = OPTIONS[model.device.type] | {"fallback_random": True}  # the same random draws as when eager
        self._graph: Any = torch.compile(call, fullgraph=True, dynamic=False, options=options)

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        if torch.compiler.is_compiling() or self._graph is None:  # a larger graph takes this one in
            return function(*args)
        if not self._is_announced:
            self._is_announced = True
            rank_zero_only(log.info)(f"Compiling {self.name}. That can take a minute, and is then cached.")
        numbers = [entry.value for entry in self._scheduled]
        if numbers != self._numbers:
            self._numbers = numbers
            for tensor, number in zip(self._tensors, numbers, strict=True):
                tensor.fill_(number)
        try:
            for entry, tensor in zip(self._scheduled, self._tensors, strict=True):
                entry.value = tensor
            if not self._copies:
                return self._graph(function, *args)
            torch.compiler.cudagraph_mark_step_begin()
            return map_tensors(torch.clone, self._graph(function, *args))
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            self.give_up("a Python value or a shape that it reads keeps changing. Keep a changing number in a buffer.")
        except torch._dynamo.exc.TorchDynamoException as error:
            self.give_up(_explain(error))
        finally:
            for entry, number in zip(self._scheduled, numbers, strict=True):
                entry.value = number
        return function(*args)

    def give_up(self, reason: str) -> None:
        if self._graph is not None:
            rank_zero_only(log.warning)(f"model.compile leaves {self.name} to run eagerly: {reason}")
        self._graph = None


class CompiledLoss:
    """Compiles the loss and its gradient, once for each actor-critic, kind of batch and shape."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._calls: dict[tuple, Compiled] = {}

    def __call__(self, batch: AnyBatch) -> Tensor:
        # A replay that holds less than a batch gives another size at each epoch.
        if isinstance(batch, SourceBatch) or not getattr(batch, "is_full", True):
            return self.model.loss(batch)
        # The replay's single steps are compiled even if the chunks of demonstrations are too long for it.
        is_replay, is_long = isinstance(batch, ReplayBatch), len(batch.step.first) > LONGEST_CHUNK
        if (kind := (is_replay, batch.step.team, is_long)) not in self._calls:
            name = _of(batch.step.team, "the replay updates" if is_replay else "the PPO updates")
            self._calls[kind] = Compiled(self.model, name)
        if is_long and batch.memory is not None:
            self._calls[kind].give_up(f"data.chunk_length is above {LONGEST_CHUNK}.")
        loss, priorities, terms = self._calls[kind](_loss, self.model, batch)
        self.model.epoch_log.terms.update(terms)
        if isinstance(batch, ReplayBatch) and priorities:
            batch.set_priorities(priorities[-1])
        return loss


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _loss(model: Any, batch: Any) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
    """Return all that the loss gives: any new priorities, since the replay cannot be part of a graph, and its terms."""
    priorities: list[Tensor] = []
    batch = batch._replace(set_priorities=priorities.append) if isinstance(batch, ReplayBatch) else batch
    return model.loss(batch), priorities, dict(model.epoch_log.terms)


def _if_shaped(shape: tuple[int, int], compiled: Compiled, estimator: Callable, reward: Tensor, *rest: Tensor) -> Any:
    """Whole episodes and turns give another shape at each epoch, which would each need a graph."""
    if reward.shape != shape:
        return estimator(reward, *rest)
    return compiled(estimator, reward, *(part.contiguous() for part in rest))


def _explain(error: Exception) -> str:
    """Return torch's reason, after the last place outside torch that it names."""
    reason, places = (
        one_line(error).partition(" Hint:")[0][:200],
        re.findall(r'File "(.+)", line (\d+), in (\S+)', str(error)),
    )
    for file, line, function in reversed(places):
        if not Path(file).is_relative_to(Path(torch.__file__).parent):
            return f"{function} cannot be traced, in {file} at line {line} ({reason})."
    return reason


def _of(team: str, name: str) -> str:
    return f"{name} of {team}" if team else name
