"""The unit in which self-imitation measures advantages."""

import torch
from torch import Tensor

from lit_ppo.support.running_moments import LIMIT, RunningMoments


class LargestReturn:
    """The largest absolute return so far, other than wild ones. It starts again if the rewards' scale falls."""

    def __init__(self) -> None:
        self.value = 0.0
        self.statistics = RunningMoments()  # of the peaks, each with both signs

    def observe(self, peaks: Tensor) -> None:
        """Add each new episode's largest absolute return."""
        peaks, before = peaks[peaks > 0], self.statistics.std.item()
        self.statistics.observe(torch.cat([peaks, -peaks]))
        if LIMIT * self.statistics.std < before:
            self.value = 0.0
        usual = peaks[self.statistics.clip(peaks) == peaks]
        self.value = max([self.value, *usual.tolist()])
