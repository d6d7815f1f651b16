"""A limit on an episode's cost: PPO-Lagrangian (Ray et al. 2019), with a damped multiplier (Stooke et al. 2020)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from lit_ppo import BadInput, Batch, RewardSignal, Segment

SCALE_DECAY = 0.8  # of the recent cost, at each epoch
MAX_EXCESS = 10.0  # without this cap, one rare cost under a limit of 0 would set the multiplier for the whole run


@dataclass
class LagrangianConfig:
    """A cost limit. Setting it, or any of its keys, turns it on.

    Args:
        cost_limit: The limit on an episode's mean cost, summed over its steps and agents.
        learning_rate: The Lagrange multiplier's step size. Each epoch, it moves by this times the relative amount by
            which the cost exceeds the limit.
        damping: The proportional gain on the latest epoch's excess cost, which damps the multiplier's oscillations.
        multiplier_init: The Lagrange multiplier at the start.
    """

    cost_limit: float = 25.0
    learning_rate: float = 0.3
    damping: float = 3.0
    multiplier_init: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise BadInput(f"model.lagrangian.{name} must be a number of at least 0, not {value!r}.")
            setattr(self, name, float(value))
        if not (self.learning_rate or self.damping or self.multiplier_init):
            raise BadInput(
                "model.lagrangian cannot act while its learning_rate, damping and multiplier_init are all 0."
            )

    def as_signal(self) -> dict:
        """Return the entry of `model.signals` that these settings stand for."""
        return {"cost": {"class_path": CostLimit, "init_args": vars(self)}}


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
        row = {"cost": self.cost, "cost_limit": self.config.cost_limit, "multiplier": self.multiplier}
        return {f"lagrangian/{name}": value for name, value in row.items()}

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.multiplier, self._integral, self._recent_cost], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.multiplier, self._integral, self._recent_cost = state.tolist()
