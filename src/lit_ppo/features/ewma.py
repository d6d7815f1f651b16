"""PPO-EWMA (Hilton et al. 2022): clip against a moving average of the policy, rather than against the one that acted.

The trust region then depends on the number of gradient steps, rather than on how often rollouts are collected.
"""

import math
from collections.abc import Mapping, Set

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

from lit_ppo import Batch, Proximal, RunningMoments
from lit_ppo.toolkit import ActorCritic, Moments, Normalizer, below_one, evaluating

MAX_RATIO = 100  # the cap on the probability ratio to the policy that acted
MAX_LOG_RATIO = 40  # to the average. Beyond it the loss is the same, and the ratio could overflow


class EWMA(Proximal):
    """Holds each team's averages. No all-reduce is needed: DDP keeps the weights equal on all ranks.

    The arguments are the keys of `model.ewma`.
    """

    def __init__(self, decay: float = 0.889, advantage_decay: float = 0.0) -> None:
        super().__init__()
        self.decay = below_one("model.ewma.decay", decay)
        self.advantage_decay = below_one("model.ewma.advantage_decay", advantage_decay)

    def setup(self) -> None:
        self.by_team = {team: Averages(policy) for team, policy in self.policy.actor_critics.items()}
        self.averages = nn.ModuleList(self.by_team.values())  # a ModuleDict would refuse some names

    def update(self, stats: Mapping[str, float]) -> None:
        """Start each new average from the present weights, which may have been loaded."""
        for averages in self.by_team.values():
            if averages.current and not averages.total:
                averages.add(self.decay)

    def log_prob(self, batch: Batch, current: Tensor) -> Tensor:
        if not batch.action:  # a central critic
            return batch.log_prob
        return self.by_team[batch.step.team].log_prob(batch).maximum(current - MAX_LOG_RATIO)

    def weigh_advantage(self, batch: Batch, current: Tensor, proximal: Tensor) -> Tensor:
        """Return (pi_p / pi_b) A, where pi_p is the average and pi_b the policy that acted."""
        behaviour = batch.log_prob.maximum(current - math.log(MAX_RATIO))
        return (proximal - behaviour).exp() * batch.advantage

    def advantage_moments(self, team: str, signal: str, advantages: Tensor) -> Moments:
        """Return the moving average of the advantages' moments, after adding this epoch's."""
        if not self.advantage_decay:
            return Moments.of(advantages)
        statistics = self.by_team[team].statistics[signal]
        statistics.decay = self.advantage_decay  # it may be scheduled
        statistics.observe(advantages)
        return statistics.moments

    def after_step(self, stepped: Set[Tensor]) -> None:
        """Update the average only for the actors that got a gradient in this step."""
        for averages in self.by_team.values():
            if any(weight in stepped for weight in averages.current.values()):
                averages.add(self.decay)


class Averages(nn.Module):
    """Averages one actor's weights. The proximal policy uses them with the current observation statistics."""

    def __init__(self, policy: ActorCritic) -> None:
        super().__init__()
        self._policy = (policy,)  # in a tuple, so that it is not saved twice
        self._sizes = [weight.numel() for weight in self.current.values()]
        self.total: Tensor = nn.Buffer(torch.zeros(()))  # W, which corrects the average's bias
        self.weights: Tensor = nn.Buffer(torch.zeros(sum(self._sizes)))
        self.statistics = {signal: RunningMoments(across_ranks=True) for signal in ["", *policy.config.value_heads]}
        for signal, statistics in self.statistics.items():  # as modules, they are saved
            self.add_module(f"{signal}_advantages" if signal else "advantages", Normalizer(statistics))

    @property
    def current(self) -> Mapping[str, Tensor]:
        """The actor's weights. A compiled loop swaps them for its own, so they are looked up each time."""
        return self._policy[0].actor_weights()

    @torch.no_grad()
    def add(self, decay: float) -> None:
        """Add the current weights:  W' = 1 + beta W,  theta_p = (theta + beta W theta_p) / W'."""
        self.total.mul_(decay).add_(1)
        self.weights.lerp_(parameters_to_vector(self.current.values()), 1 / self.total)

    @torch.no_grad()
    def log_prob(self, batch: Batch) -> Tensor:
        (policy,) = self._policy
        parts = zip(self.current.items(), self.weights.split(self._sizes), strict=True)
        weights = {name: part.view_as(weight) for (name, weight), part in parts}
        with evaluating(policy):
            output = functional_call(policy, weights, (batch.step, batch.memory), {"with_critic": False})
        return output.distribution.log_prob(batch.action)
