"""A part of an epoch that may be compiled, and saying why it is not."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path

import torch

from lit_ppo.runs.compiling.graphs import Graph
from lit_ppo.support.distributed import rank, warn_once
from lit_ppo.support.errors import one_line

log = logging.getLogger(__name__)

MOST_GRAPHS = 3  # for one form of input, each after a change of a Python value
KEEPS_CHANGING = "it reads a Python value that keeps changing. Keep such a number in a buffer, or in model.schedules."
DISAGREES = "its compiled form gave other results than the eager code."
LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)


class Part:
    """Holds the graphs of one part, such as the updates. Once it is given up, it is eager for the rest of the run.

    Attributes:
        graphs: One for each form of input, such as each shape.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.graphs: dict[Hashable, Graph] = {}
        self.given_up = ""  # why
        self._builds: Counter[Hashable] = Counter()

    def build(self, form: Hashable, function: Callable, arguments: tuple, is_loop: bool) -> Graph | None:
        """Compile the function, or give the part up. Run the eager code first, so that any error is the compiler's."""
        self._builds[form] += 1
        if self._builds[form] > MOST_GRAPHS:
            self.give_up(KEEPS_CHANGING)
            return None
        if rank() == 0:
            log.info(f"Compiling {self.name}. That can take a minute, and is then cached.")
        try:
            self.graphs[form] = Graph(function, arguments, self.device, is_loop)
        except Exception as error:
            self.give_up(explain(error))
        return self.graphs.get(form)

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
    explanation = re.search(r"Explanation: (.+)", str(error))
    reason = (
        explanation[1].partition(". ")[0] if explanation else one_line(error).partition(" While executing")[0][:200]
    )
    for file, line, function in reversed(re.findall(r'File "(.+)", line (\d+), in (\S+)', str(error))):
        if not any(map(Path(file).is_relative_to, LIBRARIES)):
            return f"{function} cannot be traced, in {file} at line {line} ({reason})"
    return reason
