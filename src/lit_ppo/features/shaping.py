"""Reward shaping from the env's `info`, which leaves the logged returns as the env pays them."""

import math

import torch
from torch import Tensor

from lit_ppo import BadInput, RewardSignal, Segment
from lit_ppo.toolkit import number


class Shaping(RewardSignal):
    """Pays a weighted sum of entries of `info`, such as the terms of a simulator's reward.

    Args:
        terms: The weight of each entry, by its key.
        weight: Multiplies the sum. Schedule it to 0, and the run ends on the env's reward alone.
    """

    def __init__(self, terms: dict[str, float], weight: float = 1.0) -> None:
        super().__init__()
        if not (isinstance(terms, dict) and terms):
            raise BadInput(f"shaping's terms must map keys of the env's info to weights, not {terms!r}.")
        self.terms = {key: number(f"shaping's weight for {key}", own, -math.inf) for key, own in terms.items()}
        self.info_keys = tuple(terms)
        self.weight = number("shaping's weight", weight)

    def setup(self) -> None:
        if self.policy.team:  # `segment.infos` has one entry for the whole env, which would pay each agent for all
            raise BadInput("shaping needs an env with one agent. For several, add the terms to the env's rewards.")

    def reward(self, segment: Segment) -> Tensor:
        return torch.stack([weight * segment.infos[key] for key, weight in self.terms.items()]).sum(0)
