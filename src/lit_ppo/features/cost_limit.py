"""A limit on an episode's cost: PPO-Lagrangian (Ray et al. 2019), with a damped multiplier (Stooke et al. 2020)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lit_ppo import Batch, RewardSignal, Segment
from lit_ppo.toolkit import LagrangianConfig

SCALE_DECAY = 0.8  # of the recent cost, at each epoch
MAX_EXCESS = 10.0  # without this cap, one rare cost under a limit of 0 would set the multiplier for the whole run


class CostLimit(RewardSignal):
    """Trains on (A - lambda A_c) / (1 + lambda), with one multiplier lambda for all agents and ranks."""

    value_head = shared = True
    weight = 0.0  # the cost's advantage comes in through `adjust_advantage`, once both are standardised
    info_keys = ("cost",)

    def __init__(self, **settings: float) -> None:
        super().__init__()
        self.config = LagrangianConfig(**settings)
        self.limits = {"cost": self.config.cost_limit}
        self.multiplier = self._integral = self.config.multiplier_init
        self._recent_cost = 0.0
        self.cost: float | None = None  # the mean over the episodes that ended in the latest rollout

    def reward(self, segment: Segment) -> Tensor:
        return segment.infos["cost"]

    def update(self, stats: Mapping[str, float]) -> None:
        """Set lambda = (I + damping e)+, where I = (I + learning_rate e)+ and e = (cost - limit) / scale."""
        self.cost = cost = stats.get("rollout/cost")
        if cost is None:
            return
        # The excess is relative, so that the cost's unit does not matter. This epoch's cost stays out of the scale,
        # or high costs would count for less than low ones and the mean would settle above the limit.
        limit, recent = self.config.cost_limit, self._recent_cost or abs(cost)
        excess = min((cost - limit) / (max(limit, recent) or 1.0), MAX_EXCESS)
        largest = MAX_EXCESS * max(limit, recent) if limit else math.inf  # or one wild cost would mute the next ones
        self._recent_cost = SCALE_DECAY * recent + (1 - SCALE_DECAY) * min(abs(cost), largest)
        self._integral = max(self._integral + self.config.learning_rate * excess, 0.0)
        # After the cost has fallen a lot, the scale is still large. So measure a cost below the limit against the limit
        # itself, which lowers the multiplier before the policy has unlearned the costly actions completely.
        present = min(excess, cost / limit - 1) if limit else excess
        self.multiplier = max(self._integral + self.config.damping * present, 0.0)

    def adjust_advantage(self, rollout: Batch) -> Tensor:
        return (rollout.advantage - self.multiplier * rollout.signals[self.name].advantage) / (1 + self.multiplier)

    def metrics(self) -> dict[str, float | None]:
        return {
            "lagrangian/cost": self.cost,
            "lagrangian/cost_limit": self.config.cost_limit,
            "lagrangian/multiplier": self.multiplier,
        }

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.multiplier, self._integral, self._recent_cost], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.multiplier, self._integral, self._recent_cost = state.tolist()
