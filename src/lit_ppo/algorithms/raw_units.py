"""Refusing a first rollout in units that no normaliser takes out, and that no network could learn from."""

import torch
from torch import Tensor

from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.support.errors import BadInput
from lit_ppo.types import Segment

LEARNABLE = (1e-4, 1e4)  # the typical sizes from which a network can learn as they are
DROWNED = (1e-6, 0.02)  # rewards that vary by this share of their size drown in it. By less, they are only rounded
FEWEST_EPISODES = 8  # that show that all have one length


def check_units(policy: ActorCritic, segment: Segment, rewards: Tensor, are_scaled: bool) -> None:
    _check_observations(policy, segment)
    if policy.has_critic:
        _check_reward_offset(segment, rewards)
        if not (are_scaled or policy.config.normalize_values):
            _check(rewards.abs(), "The rewards are", "model.normalize_values")


def _check_observations(policy: ActorCritic, segment: Segment) -> None:
    """Check the entries that reach the built-in encoders unscaled. The user's own encoder may scale them itself."""
    if policy.config.normalize_observations or policy.config.network.encoder:
        return
    for name, scaled in policy.inputs(segment.step.obs).items():
        if scaled.is_floating_point():
            sizes = scaled.reshape(len(scaled), -1).abs().amax(1)
            _check(sizes, f"The observation {name!r} is", "model.normalize_observations")


def _check_reward_offset(segment: Segment, rewards: Tensor) -> None:
    """Refuse an offset that can only add noise. Where episodes differ in length, it is a part of the task."""
    time = torch.arange(len(rewards), device=rewards.device)[:, None]
    lengths = (1 + time - (time * segment.step.first).cummax(0).values)[segment.terminated]
    if len(lengths) < FEWEST_EPISODES or segment.truncated.any() or not 1 < lengths.min() == lengths.max():
        return
    low, high = (own.item() for own in rewards[segment.step.active].aminmax())
    if DROWNED[0] < (high - low) / (max(-low, high) or 1.0) < DROWNED[1]:
        raise BadInput(
            f"The rewards go only from {low:.7g} to {high:.7g}, and every episode terminates after {int(lengths[0])} "
            "steps, so their offset drowns what the actions earn. Subtract it in data.env, or if that ending is a time "
            "limit, report it as truncated."
        )


def _check(sizes: Tensor, subject: str, key: str) -> None:
    sizes = sizes[sizes > 0]
    if len(sizes) and (sizes.max() < LEARNABLE[0] or sizes.median() > LEARNABLE[1]):
        size = sizes.median().item()
        raise BadInput(
            f"{subject} about {size:.2g}, which is too {'large' if size > 1 else 'small'} to learn from as it is. Set "
            f"{key} to true, or rescale it in data.env."
        )
