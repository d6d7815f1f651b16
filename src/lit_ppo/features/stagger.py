"""First episodes of random length, so that thousands of envs do not all reach their time limit together."""

import logging

import torch

from lit_ppo import RolloutSource, Segment
from lit_ppo.toolkit import Act, rank

log = logging.getLogger(__name__)


class Staggered(RolloutSource):
    """Advances the simulator's own step counters by a random amount.

    The shortened episodes are trained on, but are left out of the logged returns.
    """

    is_due = True

    def collect(self, actor: Act, steps: int) -> list[Segment]:
        if self.is_due:
            self.is_due = False
            envs = self.roller.envs.unwrapped
            counters, limit = (getattr(envs, name, None) for name in ("episode_length_buf", "max_episode_steps"))
            if counters is not None and limit:
                shared = torch.as_tensor(counters)  # for a NumPy array too, this writes to the env's own memory
                shared.copy_(torch.randint(limit, shared.shape))
                self.roller.episodes.leave_out()
            elif rank() == 0:
                log.info("data.env has no step counters to advance, so its episodes are not staggered.")
        return super().collect(actor, steps)

    def drop_unfinished(self) -> None:
        self.is_due = True
