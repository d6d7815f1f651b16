"""Reward scaling, for `data.normalize_rewards`."""

from typing import Any

import torch
from torch import Tensor

from lit_ppo.algorithms.returns import accumulate
from lit_ppo.core.types import Step
from lit_ppo.networks.normalizers import CLIP, Normalizer
from lit_ppo.support.moments import Moments


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return so far.

    The statistics are in `normalizer`, which belongs to the policy. Only each stream's return so far is kept here.
    """

    def __init__(self, normalizer: Normalizer, gamma: float) -> None:
        self.normalizer, self.gamma, self.returns = normalizer, gamma, torch.zeros(1)

    def __call__(self, reward: Tensor, step: Step) -> Tensor:
        """Update the statistics with [T, B] rewards, and return them scaled and clipped."""
        decay = (self.gamma * (~step.first).float()).where(step.active, 1.0)
        returns = accumulate(reward, decay, self.returns.to(reward.device))
        self.returns = returns[-1].to("cpu", copy=True)
        self.normalizer.observe(Moments.of(returns[step.active]))
        if self.normalizer.moments.var > self.normalizer.min_var:  # returns that never vary have no scale to divide by
            self.normalizer.refresh()
        return (reward / self.normalizer.std).clamp(-CLIP, CLIP)

    def drop_unfinished(self) -> None:
        self.returns = torch.zeros(1)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.returns = state["returns"]
