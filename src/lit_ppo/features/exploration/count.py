"""A count-based exploration bonus for each new observation in an episode, which is larger for rare ones."""

import math
from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor

from lit_ppo import BadInput, Batch, RewardSignal, Segment, VisitCounter

FADE = 0.8  # the fraction by which `relative_weight` is reduced once every episode succeeds
DECAY = 0.95  # of the success rate, for each episode
MAX_NUMBERS = 250_000_000  # in the hyperplanes


class CountBonus(RewardSignal):
    """Gives N^-`power` for an observation's first visit in an episode, where N counts its visits in the whole run.

    Args:
        weight: Multiplies the bonus, which is added to the env's reward.
        relative_weight: If set, it replaces `weight`, and the reward's scale no longer matters. The bonus gets a value
            head, and its standardised advantage times this is added to the reward's. That factor falls to a fifth as
            more episodes earn a positive reward. While all the env's rewards have been equal, only the bonus's
            advantage is used, unless there is another signal.
        power: The exponent of the count. 0 gives every first visit the same bonus.
        bits: The number of hyperplanes that hash float observations. By default 32, or more for fewer than four floats.
        table_size: The size of each rank's hash table of counts.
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

    def setup(self) -> None:
        if (numbers := self.policy.observation_size * (self.counter.bits or 0)) > MAX_NUMBERS:
            raise BadInput(f"The count signal's bits give {numbers:,} numbers; the limit is {MAX_NUMBERS:,}.")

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
        if self.is_only_signal and self.lowest >= self.highest:  # the env's advantage is still only noise
            return own
        return rollout.advantage + self.relative_weight * (1 - FADE * self.success_rate) * own

    def drop_unfinished(self) -> None:
        self.counter.drop_unfinished()

    def _watch_rewards(self, segment: Segment) -> None:
        """Update the range of the rewards, and the success rate, which is positive rewards per episode, up to 1."""
        # A termination counts as a reward of 0: even with a constant reward, it makes some actions better than others.
        earned = torch.cat([segment.reward[segment.step.active], 0 * segment.reward[segment.terminated]]).tolist()
        self.lowest, self.highest = min([self.lowest, *earned]), max([self.highest, *earned])
        if episodes := int(segment.ended.sum()):
            rate = min(sum(reward > 0 for reward in earned) / episodes, 1)
            self.success_rate += (1 - DECAY**episodes) * (rate - self.success_rate)
