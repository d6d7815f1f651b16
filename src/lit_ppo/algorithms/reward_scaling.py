"""Reward scaling, for `data.normalize_rewards`."""

from typing import Any

import torch
from torch import Tensor

from lit_ppo.algorithms.returns import accumulate
from lit_ppo.networks.normalizers import CLIP, ReturnNormalizer
from lit_ppo.types import Step


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return so far.

    The statistics are in `normalizer`, which belongs to the policy. Only each stream's return so far is kept here.
    """

    def __init__(self, normalizer: ReturnNormalizer, gamma: float) -> None:
        self.normalizer, self.gamma, self.returns = normalizer, gamma, torch.zeros(1)

    def __call__(self, reward: Tensor, step: Step) -> Tensor:
        """Update the statistics with [T, B] rewards, and return them scaled and clipped."""
        decay = (self.gamma * (~step.first).float()).where(step.active, 1.0)
        returns = accumulate(reward, decay, self.returns.to(reward.device))
        normalizer, statistics = self.normalizer, self.normalizer.statistics
        normalizer.observe_rewards(reward[step.active])
        normalizer.observe(returns[step.active])
        self.returns = statistics.clip(returns[-1]).cpu()  # or a wild reward would stay in them for many rollouts
        if statistics.std > statistics.fixed_floor:  # returns that never vary have no scale to divide by
            normalizer.refresh()
        return (reward / normalizer.std).clamp(-CLIP, CLIP)

    def drop_unfinished(self) -> None:
        self.returns = torch.zeros(1)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.returns = state["returns"]
