"""The checks of the `doctor` command. `examine.py` runs them in turn."""

from typing import Literal, NamedTuple

OWN_GENERATOR = "Call super().reset(seed=seed) first in reset, and draw only from self.np_random."


class Finding(NamedTuple):
    """A problem will stop a run or spoil it. A warning might."""

    level: Literal["ok", "note", "warning", "problem"]
    topic: str
    text: str
    advice: str = ""
