"""The checks of the `doctor` command. `examine.py` runs them in turn."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A problem will stop a run or spoil it. A warning might."""

    level: Literal["ok", "note", "warning", "problem"]
    topic: str
    text: str
    advice: str = ""
