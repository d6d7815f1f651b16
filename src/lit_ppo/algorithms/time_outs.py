"""Time-outs after which the env does not show the final observation.

The value of what follows such a step is unknown, and any stand-in for it would be biased. So the step is left out, and
the episode counts as truncated one step earlier, where the next observation is known.
"""

import math

import torch

from lit_ppo.support.errors import TrainingError
from lit_ppo.support.trees import rows_where
from lit_ppo.types import Segment

MOST_LOST = 10  # of rewards unlike those of any step that is trained on


def truncated_earlier(segment: Segment) -> Segment:
    """Return the segment with those steps inactive, like the step that a next-step autoreset spends on resetting."""
    if (unseen := segment.unseen_end) is None or not unseen.any():
        return segment
    precedes = torch.cat([unseen[1:], torch.zeros_like(unseen[:1])]) & ~segment.ended
    truncated = (segment.truncated & ~unseen) | precedes
    return segment._replace(
        step=segment.step._replace(active=segment.step.active & ~unseen),
        reward=segment.reward * ~unseen,
        truncated=truncated,
        infos={key: rows_where(unseen, torch.zeros_like(column), column) for key, column in segment.infos.items()},
        ended_obs=segment.next_obs_at(truncated | segment.terminated, segment.step.obs),
        unseen_end=None,
    )


class LostRewards:
    """Stops a run whose env pays at the time-out itself, since leaving that step out would leave the task out."""

    def __init__(self) -> None:
        self.lowest, self.highest = math.inf, -math.inf  # of the rewards that are trained on
        self.count = 0

    def check(self, segment: Segment) -> None:
        if (unseen := segment.unseen_end) is None or not unseen.any():
            return
        kept, lost = segment.reward[segment.step.active & ~unseen], segment.reward[unseen]
        if len(kept):
            self.lowest, self.highest = min(self.lowest, kept.min().item()), max(self.highest, kept.max().item())
        margin = max(self.highest - self.lowest, 0.01 * abs(self.highest)) if self.highest >= self.lowest else 0.0
        self.count += int(((lost < self.lowest - margin) | (lost > self.highest + margin)).sum())
        if self.count >= MOST_LOST:
            raise TrainingError(
                "data.env pays at its time-outs as it does at no other step, but shows no final observation there, so "
                'that reward cannot be learned from. Give info["final_obs"], or if the time limit is the end of the '
                "task, report it as a termination."
            )
