"""A part of an epoch that may be compiled, and saying why it is not."""

import linecache
import logging
import re
from collections.abc import Callable, Hashable
from pathlib import Path

import pytorch_lightning
import torch

from lit_ppo.runs import internals
from lit_ppo.runs.compiling.graphs import Graph, Trace, compile_trace
from lit_ppo.support.distributed import rank, warn_once
from lit_ppo.support.errors import one_line

log = logging.getLogger(__name__)

MOST_GRAPHS = 3  # for one form of input, each after a change of a Python value
KEEPS_CHANGING = "it reads a Python value that keeps changing. Keep such a number in a buffer, or in model.schedules."
NOT_A_BUFFER = "it changes a tensor that is not a module's buffer. Give that tensor to register_buffer."
DISAGREES = "its compiled form gave other results than the eager code."
LIBRARIES = [Path(file).parent for file in (torch.__file__, pytorch_lightning.__file__, __file__)]
STANDARD_LIBRARY = Path(linecache.__file__).parent


class Part:
    """Holds the graphs of one part, such as the updates. Once it is given up, it is eager for the rest of the run.

    Attributes:
        graphs: One for each form of input, such as each shape.
        traced: The digest of each trace in the whole run, for each form as text.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.graphs: dict[Hashable, Graph] = {}
        self.traced: dict[str, list[str]] = {}
        self.given_up = ""  # why
        self._built: set[Hashable] = set()  # the forms, in this process

    def build(self, form: Hashable, function: Callable, arguments: tuple, is_loop: bool) -> Graph | None:
        """Compile the function, or give the part up. Run the eager code first, so that any error is the compiler's."""
        try:
            trace = Trace(function, arguments, is_loop)
            if self._count(form, trace) > MOST_GRAPHS:
                self.give_up(KEEPS_CHANGING)
                return None
            if rank() == 0:
                log.info(f"Compiling {self.name}. That can take a minute, and is then cached.")
            self.graphs[form] = compile_trace(trace, arguments, self.device)
        except Exception as error:
            internals.leave_function_transforms()
            self.give_up(explain(error))
        return self.graphs.get(form)

    def _count(self, form: Hashable, trace: Trace) -> int:
        """Return how many graphs an unbroken run would have needed for this form."""
        digests = self.traced.setdefault(str(form), [])
        is_only_resumed = form not in self._built and digests[-1:] == [trace.digest]
        if not is_only_resumed:
            digests.append(trace.digest)
        self._built.add(form)
        return len(digests)

    def give_up(self, reason: str) -> None:
        self.given_up = self.given_up or reason
        if reason == DISAGREES:  # the file may be stale, if the code calls a function that tracing cannot see into
            for graph in self.graphs.values():
                graph.file.unlink(missing_ok=True)
        self.graphs.clear()
        self.say_eager(self.given_up)

    def say_eager(self, reason: str) -> None:
        warn_once(f"model.compile leaves {self.name} to run eagerly: {reason}")


def explain(error: Exception) -> str:
    """Return torch's reason, after the last place in the traced code that it names."""
    if "might be aliasing" in str(error):
        return "it reads a weight or a buffer that is also kept outside its module, as in a list."
    explanation = re.search(r"Explanation: (.+)", str(error))
    reason = (
        explanation[1].partition(". ")[0] if explanation else one_line(error).partition(" While executing")[0][:200]
    )
    for file, line, function in reversed(re.findall(r'File "(.+)", line (\d+), in (\S+)', str(error))):
        is_in_a_library = Path(file).parent == STANDARD_LIBRARY or any(map(Path(file).is_relative_to, LIBRARIES))
        if not is_in_a_library:
            code = linecache.getline(file, int(line)).strip()
            return f"{function} cannot be traced, in {file} at line {line}: `{code}` ({reason})"
    return reason
