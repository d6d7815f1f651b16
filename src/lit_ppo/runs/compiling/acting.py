"""Compiled rollouts: `policy.act` by itself for a Python env, the whole loop for a `TensorEnv`, and the values."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_ppo.networks.policy import Acted, Policy
from lit_ppo.rollout.tensor_roller import Block, Chance, Position, TakeStep, scan
from lit_ppo.runs.compiling.checking import Snapshot, are_close
from lit_ppo.runs.compiling.graphs import Graph, repeat, unshared
from lit_ppo.runs.compiling.parts import DISAGREES, NOT_A_BUFFER, Part, explain
from lit_ppo.support.trees import Tree, index_tensors, map_tensors, row_of, tensors_in, tensors_like
from lit_ppo.types import Step, Tensors

COMPARED_STEPS = 4  # of a rollout. Later, rounding alone may have led the two apart
WATCHED_CALLS = 2  # at the start of each rollout. The second sees a Python value that changes at every step


class CompiledAct:
    """Acts like `policy.act`.

    Args:
        streams: The size of the steps to compile for. Those of any other size are eager.
        is_wary: Check at every step that the graph still fits, as is needed if a plug-in's code runs between steps.
    """

    def __init__(self, policy: Policy, part: Part, streams: int, is_wary: bool) -> None:
        self.policy = policy
        self.part = part
        self._shape = (streams,)
        self._is_wary = is_wary
        self._calls = 0

    def __call__(self, step: Step, memory: Tensor | None, noise: Tensors | None) -> Acted:
        if step.first.shape != self._shape:
            return self.policy.act(step, memory, noise)
        arguments = (self.policy, step, memory, noise)
        form = step.action_mask is None
        graph = self.part.graphs.get(form)
        self._calls += 1
        is_watched = self._is_wary or self._calls <= WATCHED_CALLS
        if graph is not None and not is_watched:
            return graph.run(*arguments)
        return call_compiled(self.part, form, _act, *arguments)


def call_compiled(part: Part, form: Hashable, function: Callable[..., Tree], policy: Policy, *rest: object) -> Tree:
    """Return `function(policy, *rest)`, from the part's graph for this form of input. Build that if none fits."""
    arguments = (policy, *rest)
    if part.given_up:
        return function(*arguments)
    if (graph := part.graphs.get(form)) and graph.trace.fits(*arguments):
        return graph.run(*arguments)

    def compiled() -> Tree | None:
        if (graph := part.build(form, function, arguments, is_loop=False)) is None:
            return None
        return _first_run(part, graph, arguments, policy)

    return _checked(part, policy, partial(function, *arguments), compiled, are_close)


def _act(policy: Policy, step: Step, memory: Tensor | None, noise: Tensors | None) -> Acted:
    return policy.act(step, memory, noise)


class ScanArguments(NamedTuple):
    take_step: TakeStep
    position: Position
    records: Block
    chance: Chance
    span: Tensor


class CompiledScan:
    """Acts like `scan`, with the loop inside one graph.

    Args:
        modules: The policy and the env.
    """

    def __init__(self, modules: nn.Module, part: Part) -> None:
        self.modules = modules
        self.part = part
        self._record: Block  # of one step, to show the shapes

    def __call__(self, take_step: TakeStep, position: Position, chance: Chance) -> tuple[Position, Block]:
        steps = len(tensors_in(chance)[0])
        if graph := self.part.graphs.get(steps):
            arguments = self._arguments(take_step, position, chance, steps)
            if graph.trace.fits(*arguments):
                graph.run(*arguments)
                return arguments.position, arguments.records
        if self.part.given_up:
            return scan(take_step, position, chance)

        def eager() -> tuple[Position, Block]:
            last, records = scan(take_step, position, chance)
            self._record = map_tensors(lambda record: record[0].clone(), records)
            return last, records

        def compiled() -> tuple[Position, Block] | None:
            arguments = self._arguments(take_step, position, chance, steps)
            if (graph := self.part.build(steps, _scan, tuple(arguments), is_loop=True)) is None:
                return None
            _first_run(self.part, graph, arguments, self.modules)
            return arguments.position, arguments.records

        return _checked(self.part, self.modules, eager, compiled, _start_alike)

    def _arguments(self, take_step: TakeStep, position: Position, chance: Chance, steps: int) -> ScanArguments:
        records = map_tensors(lambda record: record.new_empty(steps, *record.shape), self._record)
        position = map_tensors(lambda part: part.clone(memory_format=torch.contiguous_format), position)
        span = torch.tensor([0, steps], device=self.part.device)
        return ScanArguments(take_step, position, records, unshared(chance), span)


def _scan(take_step: TakeStep, position: Position, records: Block, chance: Chance, span: Tensor) -> Tensor:
    """Take the steps, and write into `position` and `records`."""

    def advance(time: Tensor, now: Position) -> Position:
        after, record = take_step(now, map_tensors(partial(row_of, index=time), chance))
        for column, value in zip(tensors_in(records), tensors_like(records, record), strict=True):
            column.index_copy_(0, time[None], value[None])
        return after

    return repeat(advance, span, position)


def _start_alike(ours: tuple[Position, Block], theirs: tuple[Position, Block]) -> bool:
    return are_close(*(index_tensors(records, slice(COMPARED_STEPS)) for _, records in (ours, theirs)))


def _first_run(part: Part, graph: Graph, arguments: tuple, modules: nn.Module) -> Any:
    """Run the graph. If it changes a tensor that `_checked` cannot restore, undo that and give the part up."""
    restored = {*tensors_in(arguments), *modules.buffers()}
    before = Snapshot(set(graph.trace.inputs.values()) - restored, part.device)
    result = graph.run(*arguments)
    if any(map(before.has_changed, before.values)):
        before.restore()
        part.give_up(NOT_A_BUFFER)
    return result


def _checked(
    part: Part,
    modules: nn.Module,
    eager: Callable[[], Tree],
    compiled: Callable[[], Tree | None],
    agree: Callable[[Tree, Tree], bool],
) -> Tree:
    """Call both from the same state. Return the compiled result if they agree, and otherwise give the part up."""
    before = Snapshot(modules.buffers(), part.device)
    expected = eager()
    after = Snapshot(modules.buffers(), part.device)
    before.restore()
    try:
        result = compiled()
        if result is not None and not part.given_up:
            if agree(result, expected) and Snapshot((), part.device).agrees(after, before):
                return result
            part.give_up(DISAGREES)
    except Exception as error:
        part.give_up(explain(error))
    after.restore()
    return expected
