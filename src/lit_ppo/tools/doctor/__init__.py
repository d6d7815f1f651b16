"""The checks of the `doctor` command. `examine.py` runs them in turn."""

from typing import Literal, NamedTuple

SEEDING_ADVICE = "Call super().reset(seed=seed) first in reset, and draw only from self.np_random."
UNLESS_MEANT = "Training can go on, but correct this unless it is intended."
SEE_AN_ENDING = "Raise --steps or --seconds to see an episode end."


class Finding(NamedTuple):
    """The result of one check. A problem will stop or spoil a run, and a warning might."""

    level: Literal["ok", "note", "warning", "problem"]
    topic: str
    text: str
    advice: str = ""
