"""Compiling a function ahead of time, keeping the result on disk, and loops inside a graph."""

import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import platformdirs
import torch
from filelock import FileLock
from torch import Tensor

from lit_ppo.runs import internals
from lit_ppo.support.trees import Tree, map_tensors, tensors_in, tensors_like

CACHE = "TORCHINDUCTOR_CACHE_DIR"
OPTIONS = {"fallback_random": True}  # the same random draws as when eager
CPU_OPTIONS = {
    "cpp_wrapper": True,  # no Python between kernels
    "cpp_wrapper_build_separate": True,  # which builds the code between them with less optimisation, and sooner
    "cpp.use_decompose_tanh": True,
}
LOOP_OPTIONS = {"size_asserts": False}  # `fits` has checked the shapes
NOT_TRACED = object()


class Trace:
    """What a function computes, for the Python values and the shapes that it reads now.

    A call through `torch.compile` costs as much as a small eager function, mostly for checking those values. So the
    function is traced twice: here, for `fits`, which only checks, and in `compile_trace`, for a graph that only runs.

    Args:
        is_loop: Whether the function returns the result of `repeat`.

    Attributes:
        digest: Of the traced operations and constants.
        inputs: The tensors that it reads or writes, as long as they last.
    """

    def __init__(self, function: Callable, arguments: tuple, is_loop: bool) -> None:
        self.function = function
        self.is_loop = is_loop
        self.digest = ""
        self.inputs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._loop = function if is_loop else _in_empty_loop(function)
        own_copy = FunctionType(_call_if_traced.__code__.replace(), globals())  # torch keeps checks with the code
        checking: dict[str, Any] = {"backend": self._note, "options": {"guard_filter_fn": _needed_checks}}
        self._checks = torch.compile(own_copy, fullgraph=True, dynamic=False, **checking)
        with _cache():
            self._checks(self._loop, *arguments)

    def fits(self, *arguments: object) -> bool:
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._checks(self._loop, *arguments) is not NOT_TRACED

    def _note(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., list]:
        """Act as a backend for `torch.compile`, whose result computes nothing."""
        code = graph.print_readable(print_output=False, include_stride=True, include_device=True)
        self.digest = _digest([line for line in code.splitlines() if not line.lstrip().startswith("#")])
        self.inputs.update(enumerate(inputs))
        results = [None] * len(graph.graph.output_node().all_input_nodes)
        return lambda *_: results


class Graph(NamedTuple):
    trace: Trace
    run: Callable[..., Any]  # right only for arguments that the trace `fits`
    file: Path


def compile_trace(trace: Trace, arguments: tuple, device: torch.device) -> Graph:
    """Compile it ahead of time. torch does not cache a graph that has a loop, so we do."""
    options = OPTIONS | (CPU_OPTIONS if device.type == "cpu" else {})
    options |= LOOP_OPTIONS if trace.is_loop else {}
    with _cache() as folder, internals.compiling_ahead_of_time():
        file = folder / "lit_ppo" / _digest(trace.digest, options, _numerics(device))
        with FileLock(f"{file}.lock"):  # the jobs of a sweep wait for the first
            compiled = _load(file, trace.function)
            if compiled is None:
                compiled = _compile(trace.function, arguments, options)
                if trace.is_loop:
                    compiled.save_compiled_function(str(file))
    compiled.disable_guard_check()
    return Graph(trace, compiled, file)


def repeat(body: Callable[[Tensor, Tree], Tree], span: Tensor, state: Tree) -> Tensor:
    """Act like `for index in range(*span): state = body(index, state)`, inside a graph, and overwrite `state`.

    The body gets copies, which it may change. torch refuses to trace one that changes a Python object from outside it.
    The graph must return the result, which is the last index, or the compiler may drop the loop as unused.
    """

    def advance(index: Tensor, *parts: Tensor) -> tuple:
        copies = iter([part.clone() for part in parts])
        after = tensors_like(state, body(index, map_tensors(lambda _: next(copies), state)))
        return index + 1, *[torch.empty_like(old).copy_(new) for old, new in zip(parts, after, strict=True)]

    start, stop = span[0].clone(), span[1].clone()
    index, *parts = torch.while_loop(lambda index, *_: index < stop, advance, (start, *tensors_in(state)))
    for kept, part in zip(tensors_in(state), parts, strict=True):
        kept.copy_(part)
    return index


def unshared(tree: Tree) -> Tree:
    """Return contiguous tensors, of which no two share memory, as a loop's inputs must be."""
    seen = set()

    def own(tensor: Tensor) -> Tensor:
        address = tensor.untyped_storage().data_ptr()
        is_shared = address in seen
        seen.add(address)
        return tensor.clone(memory_format=torch.contiguous_format) if is_shared else tensor.contiguous()

    return map_tensors(own, tree)


def _in_empty_loop(function: Callable) -> Callable[..., Tensor]:
    """Return the function as the body of a loop, so that tracing refuses it if it changes a Python object."""
    return lambda *arguments: repeat(lambda *_: function(*arguments), torch.zeros(2, dtype=torch.long), ())


def _call_if_traced(function: Callable[..., Tensor], *arguments: object) -> object:
    """Where its checks fail, torch runs this eagerly."""
    return function(*arguments) if torch.compiler.is_compiling() else NOT_TRACED


def _needed_checks(guards: list) -> list[bool]:
    """torch's table of container types changes whenever a library is imported, which no traced code depends on."""
    return ["SUPPORTED_NODES" not in guard.name for guard in guards]


def _load(file: Path, function: Callable) -> Any:
    """Return None if the file is missing or damaged."""
    with suppress(Exception), file.open("rb") as opened:
        return torch.compiler.load_compiled_function(opened, f_globals=function.__globals__)


def _compile(function: Callable, arguments: tuple, options: dict[str, Any]) -> Any:
    unchecked = options | {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    lazy: Any = torch.compile(function, fullgraph=True, dynamic=False, options=unchecked)
    # torch files a graph with a loop under a key from `random`. In a seeded run, that would be another graph's key.
    seeded = random.getstate()
    random.seed()
    try:
        return lazy.aot_compile((arguments, {}))
    finally:
        random.setstate(seeded)


def _numerics(device: torch.device) -> tuple:
    """Return what a compiled graph depends on, beside its code."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    exactness = (torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled())
    gpu = device.type == "cuda" and torch.cuda.get_device_name(device)
    return sys.version, torch.__version__, torch.get_num_threads(), autocast, exactness, gpu


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def _cache() -> Iterator[Path]:
    """Within the block, have torch cache in the user's cache folder, rather than in its own, which is temporary."""
    before = os.environ.get(CACHE, "")
    if before and not Path(before).match(f"{tempfile.gettempdir()}/torchinductor_*"):  # torch sets that itself
        yield Path(before)
        return
    processor = _digest(sorted(torch.cpu.get_capabilities().items()))[:8]  # a cluster's nodes may share the folder
    folder = platformdirs.user_cache_path("lit_ppo") / "compiled" / processor
    os.environ[CACHE] = str(folder)
    try:
        yield folder
    finally:
        del os.environ[CACHE]
        if before:
            os.environ[CACHE] = before
