"""A limit on an episode's cost: PPO-Lagrangian (Ray et al. 2019), with a damped multiplier (Stooke et al. 2020)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.batch import Batch
from lit_ppo.errors import number
from lit_ppo.losses import value_error
from lit_ppo.metrics import Row

SCALE_DECAY = 0.8  # of the recent cost, an epoch
LARGEST_EXCESS = 10.0  # or under a limit of 0, one cost after a long calm would decide the rest of the run


@dataclass
class LagrangianConfig:
    """A cost limit. Setting it, or any of its keys, turns it on.

    Args:
        cost_limit: The most that an episode may cost on average, summed over its steps and agents.
        learning_rate: How far the multiplier moves in an epoch, for each unit of relative excess.
        damping: The weight of the epoch's own excess, which damps the multiplier's swings.
        multiplier_init: The multiplier at the start.
    """

    cost_limit: float = 25.0
    learning_rate: float = 0.3
    damping: float = 3.0
    multiplier_init: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            setattr(self, name, number(f"model.lagrangian.{name}", value))


def cost_error(cost_value: Tensor, batch: Batch, clip: float | None, huber_delta: float | None) -> Tensor:
    """The cost critic's loss at each step, which is the reward critic's."""
    assert batch.cost_value is not None and batch.cost_target is not None
    return value_error(cost_value, batch.cost_value, batch.cost_target, clip, huber_delta)


def keeps_limit(cost: Any, limit: float) -> Any:
    """For a number or a tensor. The slack is for rounding: ten costs of 0.1 keep a limit of 1."""
    return cost <= limit * (1 + 1e-6)


class Lagrangian(nn.Module):
    """The multiplier, lambda: one for all teams and ranks."""

    def __init__(self, config: LagrangianConfig) -> None:
        super().__init__()
        self.config = config
        self.multiplier = self._integral = config.multiplier_init
        self._recent_cost = 0.0

    def update(self, cost: float | None) -> Row:
        """Once an epoch, with the mean cost of the episodes that ended in it, if any did. Gives the epoch's columns.

        e = (cost - limit) / scale      I = (I + learning_rate e)+      lambda = (I + damping e)+
        """
        limit = self.config.cost_limit
        if cost is not None:
            # Relative, so that the cost's unit does not matter. This epoch's cost stays out of the scale, or high
            # costs would count for less than low ones and the mean would settle above the limit.
            recent = self._recent_cost or abs(cost)
            excess = min((cost - limit) / (max(limit, recent) or 1.0), LARGEST_EXCESS)
            self._recent_cost = SCALE_DECAY * recent + (1 - SCALE_DECAY) * abs(cost)
            self._integral = max(self._integral + self.config.learning_rate * excess, 0.0)
            # After a long fall the scale is still large. Measuring slack by the limit lets go before the policy has
            # given up the costly actions for good.
            present = min(excess, cost / limit - 1) if limit else excess
            self.multiplier = max(self._integral + self.config.damping * present, 0.0)
        return {"lagrangian/cost": cost, "lagrangian/cost_limit": limit, "lagrangian/multiplier": self.multiplier}

    def penalize(self, rollout: Batch) -> Batch:
        """With (A - lambda A_c) / (1 + lambda) as its advantage."""
        assert rollout.cost_advantage is not None
        advantage = (rollout.advantage - self.multiplier * rollout.cost_advantage) / (1 + self.multiplier)
        return rollout._replace(advantage=advantage)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.multiplier, self._integral, self._recent_cost], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.multiplier, self._integral, self._recent_cost = state.tolist()
