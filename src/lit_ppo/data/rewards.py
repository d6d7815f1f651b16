"""Reward normalisation."""

from typing import Any

import torch
from torch import Tensor

from lit_ppo.batch import Segment
from lit_ppo.moments import Moments
from lit_ppo.networks.normalizers import CLIP, Normalizer
from lit_ppo.returns import accumulate


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return so far. No mean is removed.

    The statistics are in `normalizer`, which belongs to the policy. Only each env's return so far is kept here.
    """

    returns: Tensor

    def __init__(self, normalizer: Normalizer, gamma: float) -> None:
        self.normalizer = normalizer
        self.gamma = gamma
        self.drop_unfinished()

    def __call__(self, segment: Segment) -> Tensor:
        reward, step = segment.reward, segment.step
        returns = accumulate(reward, self.gamma * (~step.first).float(), self.returns.to(reward.device))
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
