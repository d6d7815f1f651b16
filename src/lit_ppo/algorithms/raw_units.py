"""Refusing units that no network could learn from, where the config has turned their normalisation off."""

from torch import Tensor

from lit_ppo.core.types import Segment
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.support.errors import BadInput

LEARNABLE = (1e-4, 1e4)  # the typical sizes from which a network can learn as they are


def check_raw_observations(policy: ActorCritic, segment: Segment) -> None:
    """Check the entries that reach the built-in encoders unscaled. The user's own encoder may scale them itself."""
    if policy.config.normalize_observations or policy.config.network.encoder:
        return
    for name, scaled in policy.inputs(segment.step.obs).items():
        if scaled.is_floating_point():
            sizes = scaled.reshape(len(scaled), -1).abs().amax(1)
            _check(sizes, f"The observation {name!r} is", "model.normalize_observations")


def check_raw_rewards(policy: ActorCritic, rewards: Tensor) -> None:
    if not policy.config.normalize_values:
        _check(rewards.abs(), "The rewards are", "model.normalize_values")


def _check(sizes: Tensor, subject: str, key: str) -> None:
    sizes = sizes[sizes > 0]
    if len(sizes) and (sizes.max() < LEARNABLE[0] or sizes.median() > LEARNABLE[1]):
        size = sizes.median().item()
        raise BadInput(
            f"{subject} about {size:.2g}, which is too {'large' if size > 1 else 'small'} to learn from as it is. Set "
            f"{key} to true, or rescale it in data.env."
        )
