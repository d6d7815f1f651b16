"""PPO-EWMA (Hilton et al. 2022): clip against a moving average of the policy, rather than against the one that acted.

The trust region then depends on the number of gradient steps, rather than on how often rollouts are collected.
"""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.normalizers import Normalizer
from lit_ppo.networks.policy import Policy
from lit_ppo.runs.settings import EWMAConfig
from lit_ppo.support.moments import Moments
from lit_ppo.support.running_moments import RunningMoments
from lit_ppo.types import Batch


class EWMA(nn.Module):
    """Holds each actor-critic's averages. No all-reduce is needed: DDP keeps the weights equal on all ranks."""

    def __init__(self, config: EWMAConfig) -> None:
        super().__init__()
        self.config = config

    def setup(self, policy: Policy) -> None:
        self.of = {name: Averages(own, self.config) for name, own in policy.actor_critics.items()}
        self.averages = nn.ModuleList(self.of.values())

    def log_prob(self, batch: Batch) -> Tensor:
        """Return the log-probabilities of the batch's actions under the proximal policy."""
        return self.of[batch.step.team].log_prob(batch) if batch.action else batch.log_prob

    def update(self) -> None:
        """After an optimiser step, update the average only for the actors that got a gradient in it."""
        for averages in self.of.values():
            if any(weight.grad is not None for weight in averages.current.values()):
                averages.update()

    def start(self) -> None:
        """Start each new average from the present weights, which may have been loaded."""
        for averages in self.of.values():
            if averages.current and not averages.total:
                averages.update()


class Averages(nn.Module):
    """Averages one actor's weights. The proximal policy uses them with the current observation statistics."""

    total: Tensor
    weights: Tensor

    def __init__(self, policy: ActorCritic, config: EWMAConfig) -> None:
        super().__init__()
        self._policy = (policy,)  # in a tuple, so that it is not saved twice
        self.config, self.current = config, policy.actor_weights()
        self._sizes = [weight.numel() for weight in self.current.values()]
        self.register_buffer("total", torch.zeros(()))  # W, which corrects the average's bias. 0 until `start`
        self.register_buffer("weights", torch.zeros(sum(self._sizes)))
        for name in ("advantages", *(f"{signal}_advantages" for signal in policy.config.value_heads)):
            self.add_module(name, Normalizer(RunningMoments(across_ranks=True)))

    def pool(self, signal: str, advantages: Tensor) -> Moments:
        """Return the moving average of the advantages' moments, after adding this epoch's. "" is the env's reward."""
        if not self.config.advantage_decay:
            return Moments.of(advantages)
        statistics = getattr(self, f"{signal}_advantages" if signal else "advantages").statistics
        statistics.decay = self.config.advantage_decay
        statistics.observe(advantages)
        return statistics.moments

    @torch.no_grad()
    def update(self) -> None:
        """Add the current weights:  W' = 1 + beta W,  theta_p = (theta + beta W theta_p) / W'."""
        self.total.mul_(self.config.decay).add_(1)
        self.weights.lerp_(parameters_to_vector(self.current.values()), 1 / self.total)

    @torch.no_grad()
    def log_prob(self, batch: Batch) -> Tensor:
        parts = zip(self.current.items(), self.weights.split(self._sizes), strict=True)
        weights, (policy,) = {name: part.view_as(own) for (name, own), part in parts}, self._policy
        with evaluating(policy):
            output = functional_call(policy, weights, (batch.step, batch.memory), {"with_critic": False})
        return output.distribution.log_prob(batch.action)
