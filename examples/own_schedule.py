"""Your own schedule: a linear warm-up and then a cosine decay, for the learning rate and the entropy bonus.

python -m lit_ppo fit --config own_schedule.yaml
"""

import math

from lit_ppo import Schedule


class WarmupCosine(Schedule):
    """Rises to the configured value, and then falls along half a cosine (Loshchilov and Hutter 2017).

    Args:
        warmup: The share of `data.total_steps` that the rise takes.
        start: The first value, as a share of the configured one. With a rate of 0, the first rollout would be wasted.
        end: The last value, as such a share.
    """

    def __init__(self, warmup=0.1, start=0.1, end=0.0):
        super().__init__()
        self.warmup, self.start, self.end = warmup, start, end

    def forward(self, initial, progress):
        """Return the value for an epoch. `initial` is the configured one, and `progress` goes from 0 to 1."""
        if progress < self.warmup:
            return initial * (self.start + (1 - self.start) * progress / self.warmup)
        angle = math.pi * (progress - self.warmup) / (1 - self.warmup)
        return initial * (self.end + (1 - self.end) * (1 + math.cos(angle)) / 2)
