"""The KL term of magnetic mirror descent (Sokota et al. 2023), which makes self-play converge rather than circle."""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor

from lit_ppo import Batch, LossTerm, Output
from lit_ppo.toolkit import ActorCritic, number


class Magnet(LossTerm):
    """Adds KL(policy || magnet), where the magnet is a slow copy of the policy.

    Args:
        weight: Multiplies the loss.
        rate: How far the magnet's weights move towards the policy's at each epoch, from 0 to 1.
    """

    def __init__(self, weight: float = 0.4, rate: float = 0.025) -> None:
        super().__init__()
        self.weight = number("magnet's weight", weight)
        self.rate = number("magnet's rate", rate, high=1)
        self.epochs = 0

    def setup(self) -> None:
        self.magnet = deepcopy(self.policy).requires_grad_(False)

    @torch.no_grad()
    def update(self, stats: Mapping[str, float]) -> None:
        self.epochs += 1
        # Start as a plain mean, so that the first update overwrites the magnet's weights from before `--init_from`.
        rate = max(self.rate, 1 / self.epochs)
        for slow, weight in zip(self.magnet.parameters(), self.policy.parameters(), strict=True):
            slow.lerp_(weight, rate)
        for copied, statistic in zip(self.magnet.buffers(), self.policy.buffers(), strict=True):
            copied.copy_(statistic)

    def forward(self, batch: Batch, output: Output, policy: ActorCritic) -> Tensor:
        with torch.no_grad():
            slow = self.magnet(batch.step, batch.memory, with_critic=False).distribution
        return self.weight * output.distribution.kl(slow)
