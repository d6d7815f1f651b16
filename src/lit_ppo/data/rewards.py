"""The statistics behind reward normalisation."""

from typing import Any

import torch
from torch import Tensor

from lit_ppo.batch import Step
from lit_ppo.moments import Moments
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.returns import accumulate


class RewardScaler:
    """Follows the deviation of the discounted return so far, by which `Targets` divides rewards.

    The statistics are in `normalizer`, which belongs to the policy. Only each stream's return so far is kept here.
    """

    returns: Tensor

    def __init__(self, normalizer: Normalizer, gamma: float) -> None:
        self.normalizer = normalizer
        self.gamma = gamma
        self.drop_unfinished()

    def observe(self, reward: Tensor, step: Step) -> None:
        returns = accumulate(reward, self.gamma * (~step.first).float(), self.returns.to(reward.device))
        self.returns = returns[-1].to("cpu", copy=True)
        self.normalizer.observe(Moments.of(returns[step.active]))
        if self.normalizer.moments.var > self.normalizer.min_var:  # returns that never vary have no scale to divide by
            self.normalizer.refresh()

    def drop_unfinished(self) -> None:
        self.returns = torch.zeros(1)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.returns = state["returns"]
