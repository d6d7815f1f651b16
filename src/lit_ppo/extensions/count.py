"""A count bonus: an episode is paid for each observation that it reaches, and most for those that are rare."""

import math
from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor

from lit_ppo import BadInput, Batch, RewardSignal, Segment, VisitCounter

FADE = 0.8  # the share of a relative weight that is gone once every episode succeeds
DECAY = 0.95  # of the success rate, for each episode


class CountBonus(RewardSignal):
    """Pays N^-`power` for an observation's first visit in an episode, where N counts its visits in the whole run.

    Args:
        weight: Multiplies the bonus, which is added to the env's reward.
        relative_weight: If set, it replaces `weight`. The bonus gets a value head, and its standardised advantage
            times this is added to the reward's. So the reward's scale does not matter. Until the reward has told any
            two paths apart, the bonus's advantage is used alone, unless there is another signal. The weight falls to a
            fifth as more of the episodes earn a positive reward.
        power: 0 pays every first visit alike.
        bits: The hyperplanes that tell real-valued observations apart. By default 32, or more for under four numbers.
        table_size: The number of counts that each rank keeps.
    """

    def __init__(
        self,
        weight: float = 0.005,
        relative_weight: float | None = None,
        power: float = 0.5,
        bits: int | None = None,
        table_size: int = 2**20,
    ) -> None:
        super().__init__()
        for name, value in {"weight": weight, "relative_weight": relative_weight or 0, "power": power}.items():
            if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise BadInput(f"The count signal's {name} must be a number of at least 0, not {value!r}.")
        self.value_head = relative_weight is not None
        self.weight, self.relative_weight, self.power = 0.0 if self.value_head else weight, relative_weight, power
        self.counter = VisitCounter(bits, table_size)
        self.lowest, self.highest = math.inf, -math.inf  # of the env's rewards so far
        self.success_rate, self.is_only_signal = 0.0, True

    def reward(self, segment: Segment) -> Tensor:
        if self.value_head:
            self._watch_rewards(segment)
        is_new, visits = self.counter.visit(segment)
        return is_new * visits**-self.power

    def update(self, stats: Mapping[str, float]) -> None:
        self.is_only_signal = [key for key in stats if key.startswith("signal/")] == [f"signal/{self.name}"]

    def adjust_advantage(self, rollout: Batch) -> Tensor:
        if self.relative_weight is None:
            return rollout.advantage
        own = rollout.signals[self.name].advantage
        if self.is_only_signal and self.lowest >= self.highest:  # the rest is the critic's noise, standardised
            return own
        return rollout.advantage + self.relative_weight * (1 - FADE * self.success_rate) * own

    def drop_unfinished(self) -> None:
        self.counter.drop_unfinished()

    def _watch_rewards(self, segment: Segment) -> None:
        """Update the rewards' range, and the success rate: the positive rewards for each episode, up to 1."""
        # After a termination, the rewards are 0. So it tells paths apart even if every step pays the same.
        earned = torch.cat([segment.reward[segment.step.active], 0 * segment.reward[segment.terminated]]).tolist()
        self.lowest, self.highest = min([self.lowest, *earned]), max([self.highest, *earned])
        if episodes := int(segment.ended.sum()):
            rate = min(sum(reward > 0 for reward in earned) / episodes, 1)
            self.success_rate += (1 - DECAY**episodes) * (rate - self.success_rate)
