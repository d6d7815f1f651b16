"""`model.compile`: acting, the advantages and the loss, each as it is written, through `torch.compile`."""

import logging
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor

from lit_ppo.algorithms.returns import GAE
from lit_ppo.algorithms.schedules import Schedules
from lit_ppo.rollout.plan import Plan
from lit_ppo.seams import Estimator
from lit_ppo.support.errors import one_line
from lit_ppo.support.trees import map_tensors
from lit_ppo.types import AnyBatch, Batch, ReplayBatch, SourceBatch, Tensors

if TYPE_CHECKING:
    from lit_ppo.module import PPO

log = logging.getLogger(__name__)

Call = Callable[..., Any]  # like `operator.call`

# A graph holds each step of a loop over time, so compiling takes longer with each.
LONGEST_CHUNK, LONGEST_ROLLOUT = 64, 128
OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"cpp_wrapper": True, "cpp.use_decompose_tanh": True},  # no Python between kernels, and a quicker tanh
    "cuda": {"triton.cudagraphs": True},
}


class Calls:
    """How the four parts that can be compiled are called. Here each runs eagerly."""

    act: Call = operator.call
    env_steps: Call = operator.call

    def advantages(self, team: str) -> Call:
        return operator.call

    def loss(self, model: "PPO", batch: AnyBatch) -> Tensor:
        with model.schedules.as_tensors():
            return model.loss(batch)

    def running(self) -> AbstractContextManager[object]:
        """Return the context of a fit."""
        return nullcontext()


class CompiledCalls(Calls):
    """Which calls are compiled never depends on when the process started, or a resumed run would round differently."""

    def __init__(self, model: "PPO", plan: Plan, device: torch.device) -> None:
        self.model = model
        self.plan = plan
        self.device = device
        self.act = self._compiled("acting")
        self.env_steps = self._compiled("the env's steps")
        self._losses: dict[tuple[bool, str, bool], Compiled] = {}

    def advantages(self, team: str) -> Call:
        obstacle = None
        if type(self.model.estimator).forward is not GAE.forward and self.plan.rollout_steps > LONGEST_ROLLOUT:
            obstacle = f"model.estimator may loop over the steps, and there are over {LONGEST_ROLLOUT}."
        streams = self.plan.num_envs * self.model.policy.spec.streams[team][1]
        return partial(_if_shaped, (self.plan.rollout_steps, streams), self._compiled("the advantages", team, obstacle))

    def loss(self, model: "PPO", batch: AnyBatch) -> Tensor:
        """Compile the loss and its gradient, once for each team, kind of batch and shape."""
        # A replay that holds less than a batch gives another size at each epoch.
        if isinstance(batch, SourceBatch) or (isinstance(batch, ReplayBatch) and not batch.is_full):
            return super().loss(model, batch)
        # The replay's single steps are compiled even if the chunks of demonstrations are too long for it.
        is_replay = isinstance(batch, ReplayBatch)
        is_long = len(batch.step.first) > LONGEST_CHUNK
        if (kind := (is_replay, batch.step.team, is_long)) not in self._losses:
            self._losses[kind] = self._compiled(
                "the replay updates" if is_replay else "the PPO updates", batch.step.team
            )
        if is_long and batch.memory is not None:
            self._losses[kind].give_up(f"data.chunk_length is above {LONGEST_CHUNK}.")
        loss, terms, priorities = self._losses[kind](pure_loss, model, batch._replace(is_last=False))
        model.epoch_log.record(terms)
        if isinstance(batch, ReplayBatch) and priorities:
            batch.set_priorities(priorities[-1])
        return loss

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for weight in self.model.parameters():
                if uses_cuda_graphs(self.device) and weight.requires_grad:
                    hooks.enter_context(weight.register_hook(_copy_gradient))
            yield

    def _compiled(self, name: str, team: str = "", obstacle: str | None = None) -> "Compiled":
        if self.device.type not in OPTIONS:
            obstacle = "it needs a CPU or a CUDA device."
        return Compiled(f"{name} of {team}" if team else name, self.model.schedules, self.device, obstacle)


def pure_loss(model: "PPO", batch: Batch | ReplayBatch) -> tuple[Tensor, Tensors, list[Tensor]]:
    """Return all that the loss gives: its terms, and any new priorities, since the replay cannot be part of a graph."""
    priorities: list[Tensor] = []
    if isinstance(batch, ReplayBatch):
        batch = batch._replace(set_priorities=priorities.append)
    with model.epoch_log.recording_apart() as terms:
        return model.loss(batch), terms, priorities


def uses_cuda_graphs(device: torch.device) -> bool:
    """A CUDA graph overwrites its outputs and gradients when any graph next runs, so they have to be copied."""
    return device.type == "cuda"


def _copy_gradient(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone()  # a graph may give None for a weight that it does not use


class Compiled:
    """Acts like `operator.call`, but compiles the call. If that fails, it says why, and from then on runs eagerly."""

    def __init__(self, name: str, schedules: Schedules, device: torch.device, obstacle: str | None) -> None:
        self._obstacle = obstacle  # a known reason why it cannot be compiled
        self.name = name
        self.schedules = schedules
        self._is_announced = False
        self._is_cuda_graph = uses_cuda_graphs(device)
        call = FunctionType(_call.__code__.replace(), globals())  # torch allows one code object only eight graphs
        options = OPTIONS.get(device.type, {}) | {"fallback_random": True}  # the same random draws as when eager
        self._graph: Call | None = torch.compile(call, fullgraph=True, dynamic=False, options=options)

    def __call__(self, function: Call, *args: Any) -> Any:
        if self._obstacle is not None:
            self.give_up(self._obstacle)
        if torch.compiler.is_compiling() or self._graph is None:  # a larger graph takes this one in
            return function(*args)
        if not self._is_announced:
            self._is_announced = True
            rank_zero_only(log.info)(f"Compiling {self.name}. That can take a minute, and is then cached.")
        try:
            with self.schedules.as_tensors(copied=not self._is_cuda_graph):
                if not self._is_cuda_graph:
                    return self._graph(function, *args)
                torch.compiler.cudagraph_mark_step_begin()
                return map_tensors(torch.clone, self._graph(function, *args))
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            self.give_up("a Python value or a shape that it reads keeps changing. Keep a changing number in a buffer.")
        except torch._dynamo.exc.TorchDynamoException as error:
            self.give_up(_explain(error))
        return function(*args)

    def give_up(self, reason: str) -> None:
        if self._graph is not None:
            rank_zero_only(log.warning)(f"model.compile leaves {self.name} to run eagerly: {reason}")
        self._graph = None


def _call(function: Call, *args: Any) -> Any:
    return function(*args)


def _if_shaped(
    shape: tuple[int, int], compiled: Compiled, estimator: Estimator, reward: Tensor, *rest: Tensor
) -> tuple[Tensor, Tensor]:
    """Whole episodes and turns give another shape at each epoch, which would each need a graph."""
    if reward.shape != shape:
        return estimator(reward, *rest)
    return compiled(estimator, reward, *(part.contiguous() for part in rest))


def _explain(error: Exception) -> str:
    """Return torch's reason, after the last place outside torch that it names."""
    reason = one_line(error).partition(" Hint:")[0][:200]
    places = re.findall(r'File "(.+)", line (\d+), in (\S+)', str(error))
    for file, line, function in reversed(places):
        if not Path(file).is_relative_to(Path(torch.__file__).parent):
            return f"{function} cannot be traced, in {file} at line {line} ({reason})."
    return reason
