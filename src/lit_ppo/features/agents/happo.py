"""HAPPO (Kuba et al. 2022): one critic's advantage for all agents, which are updated in turn."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lit_ppo.features.agents.spec import CRITIC
from lit_ppo.types import Batch


def with_central_advantage(rollouts: dict[str, Batch]) -> dict[str, Batch]:
    """Give the actors the critic's advantage, and leave the critic only its target."""
    critic = rollouts[CRITIC]
    zeros = torch.zeros_like(critic.advantage)
    actors = {
        team: rollout._replace(advantage=critic.advantage, signals=critic.signals, target=zeros)
        for team, rollout in rollouts.items()
    }
    return actors | {CRITIC: critic._replace(advantage=zeros)}


def turns(
    rollouts: dict[str, Batch], log_prob: Callable[[Batch], Tensor], generator: torch.Generator | None
) -> Iterator[Batch]:
    """Yield each agent's [T, B] rollout, and then the critic's. Train on each before asking for the next.

    An agent's objective is F min(r A, clip(r) A). The factor F is the product of the probability ratios of the agents
    that were updated before it. F is positive, so it can be multiplied into the advantage, and the loss needs no
    change. With a `generator`, the agents come in a random order.
    """
    agents = [team for team in rollouts if team != CRITIC]
    if generator is not None:
        agents = [agents[index] for index in torch.randperm(len(agents), generator=generator)]
    factor = torch.ones_like(rollouts[CRITIC].advantage)
    for agent in agents[:-1]:
        rollout = rollouts[agent]
        before = log_prob(rollout)  # not the stored one, which under `whole_episodes` can be epochs old
        yield rollout._replace(advantage=factor * rollout.advantage)
        factor = factor * torch.where(rollout.step.active, (log_prob(rollout) - before).exp(), 1.0)
    yield rollouts[agents[-1]]._replace(advantage=factor * rollouts[agents[-1]].advantage)
    yield rollouts[CRITIC]
