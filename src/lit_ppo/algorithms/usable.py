"""Making a segment fit to train on, or refusing one from which the task could not be learned."""

import math

import torch
from torch import Tensor

from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.trees import rows_where
from lit_ppo.types import Segment

MOST_LOST = 10  # of rewards unlike those of any step that is trained on
LEARNABLE = (1e-4, 1e4)  # the typical sizes from which a network can learn as they are
DROWNED = (1e-6, 0.02)  # rewards that vary by this share of their size drown in it. By less, they are only rounded
FEWEST_EPISODES = 8  # that show that all have one length


def truncated_earlier(segment: Segment) -> Segment:
    """Leave out each time-out after which the env did not show the final observation.

    The value of what follows such a step is unknown, and any stand-in for it would be biased. So the step becomes
    inactive, and the episode counts as truncated one step earlier, where the next observation is known.
    """
    if (unseen := segment.unseen_end) is None or not unseen.any():
        return segment
    precedes = torch.cat([unseen[1:], torch.zeros_like(unseen[:1])]) & ~segment.ended
    truncated = (segment.truncated & ~unseen) | precedes
    return segment._replace(
        step=segment.step._replace(active=segment.step.active & ~unseen),
        reward=segment.reward * ~unseen,
        truncated=truncated,
        infos={key: rows_where(unseen, torch.zeros_like(column), column) for key, column in segment.infos.items()},
        ended_obs=segment.next_obs_at(truncated | segment.terminated, segment.step.obs),
        unseen_end=None,
    )


class LostRewards:
    """Stops a run whose env pays at the time-out itself, since leaving that step out would leave the task out."""

    def __init__(self) -> None:
        self.lowest, self.highest = math.inf, -math.inf  # of the rewards that are trained on
        self.count = 0

    def check(self, segment: Segment) -> None:
        if (unseen := segment.unseen_end) is None or not unseen.any():
            return
        kept = segment.reward[segment.step.active & ~unseen]
        lost = segment.reward[unseen]
        if len(kept):
            self.lowest = min(self.lowest, kept.min().item())
            self.highest = max(self.highest, kept.max().item())
        margin = max(self.highest - self.lowest, 0.01 * abs(self.highest)) if self.highest >= self.lowest else 0.0
        self.count += int(((lost < self.lowest - margin) | (lost > self.highest + margin)).sum())
        if self.count >= MOST_LOST:
            raise TrainingError(
                "data.env pays at its time-outs as it does at no other step, but shows no final observation there, so "
                'that reward cannot be learned from. Give info["final_obs"], or if the time limit is the end of the '
                "task, report it as a termination."
            )


def check_units(policy: ActorCritic, segment: Segment, rewards: Tensor, are_scaled: bool) -> None:
    """Refuse a first rollout in units that no normaliser takes out, and that no network could learn from."""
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
    low, high = (bound.item() for bound in rewards[segment.step.active].aminmax())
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
