"""PPO-EWMA (Hilton et al. 2022): clip against a moving average of the policy, rather than against the one that acted.

How far the policy may move is then set in gradient steps, and no longer by how often rollouts are taken.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

from lit_ppo.batch import Batch
from lit_ppo.errors import below_one
from lit_ppo.moments import Moments
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.networks.policy import Policy, teams_of


@dataclass
class EWMAConfig:
    """An averaged proximal policy. Setting it, or any of its keys, turns it on.

    Args:
        decay: Of the average of the weights, at each gradient step. Its age is decay / (1 - decay) steps.
        advantage_decay: Of the statistics that standardise advantages, at each epoch. 0 uses the epoch's own.
    """

    decay: float = 0.889
    advantage_decay: float = 0.0

    def __post_init__(self) -> None:
        self.decay = below_one("model.ewma.decay", self.decay)
        self.advantage_decay = below_one("model.ewma.advantage_decay", self.advantage_decay)


class EWMA(nn.Module):
    """Each team's averages. Ranks need not meet over them, since their weights are equal."""

    def __init__(self, config: EWMAConfig) -> None:
        super().__init__()
        self.config = config

    def follow(self, policy: Policy) -> None:
        self.teams = {team: Averages(own, self.config) for team, own in teams_of(policy).items()}
        self.averages = nn.ModuleList(self.teams.values())

    def log_prob(self, batch: Batch) -> Tensor:
        """Of the batch's actions under the proximal policy."""
        return self.teams[batch.step.team].log_prob(batch) if batch.action else batch.log_prob

    def update(self, gradients: list[dict[Tensor, Tensor]]) -> None:
        """After each gradient step. A team that sat it out does not age."""
        for team in self.teams.values():
            if any(weight in group for weight in team.live.values() for group in gradients):
                team.update()

    def start(self) -> None:
        """From the weights as they are now, which may have been loaded, unless it has started."""
        for team in self.teams.values():
            if team.live and not team.total:
                team.update()

    def pool(self, team: str, is_cost: bool, moments: Moments) -> Moments:
        """An epoch's advantage statistics, averaged with those of the epochs before it."""
        own = self.teams[team]
        normalizer = own.cost_advantages if is_cost else own.advantages
        normalizer.observe(moments)
        return normalizer.moments


class Averages(nn.Module):
    """One team's. Only the actor's weights are averaged: the proximal policy uses today's observation statistics."""

    total: Tensor
    weights: Tensor

    def __init__(self, policy: ActorCritic, config: EWMAConfig) -> None:
        super().__init__()
        self._policy = (policy,)  # in a tuple, so that it is not saved twice
        self.decay = config.decay
        self.live = policy.actor_weights()
        self._sizes = [weight.numel() for weight in self.live.values()]
        self.register_buffer("total", torch.zeros(()))  # W, the sum of the decayed shares. 0 until `start`
        self.register_buffer("weights", torch.zeros(sum(self._sizes)))
        self.advantages = Normalizer(decay=config.advantage_decay)
        self.cost_advantages = Normalizer(decay=config.advantage_decay)

    @torch.no_grad()
    def update(self) -> None:
        """W' = 1 + beta W,  theta_p = (theta + beta W theta_p) / W'."""
        self.total.mul_(self.decay).add_(1)
        self.weights.lerp_(parameters_to_vector(self.live.values()), 1 / self.total)

    @torch.no_grad()
    def log_prob(self, batch: Batch) -> Tensor:
        parts = zip(self.live.items(), self.weights.split(self._sizes), strict=True)
        weights, (policy,) = {name: part.view_as(live) for (name, live), part in parts}, self._policy
        with evaluating(policy):
            output = functional_call(policy, weights, (batch.step, batch.memory), {"with_critic": False})
        return output.distribution.log_prob(batch.action)
