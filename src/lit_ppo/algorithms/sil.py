"""The settings and the terms of the self-imitation loss (Oh et al. 2018). `PPO.sil_loss` puts them together."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lit_ppo.support.distributed import stack_ranks, world_size
from lit_ppo.support.errors import count, number, positive, positive_or_none


@dataclass
class SILConfig:
    """The self-imitation loss, which is used once `data.replay` is set.

    Args:
        coef: The weight of the whole self-imitation loss.
        value_coef: The weight of the self-imitation value loss.
        entropy_coef: The weight of the entropy bonus on replayed steps.
        clip: Advantages are clipped to at most this.
        min_samples: The loss is summed over the steps whose return beats the critic, and divided by their number, or by
            this if there are fewer.
        max_nlogp: Actions whose negative log-prob is above this give no gradient.
        normalize: Measure advantages as a share of the largest return so far. False keeps the critic's units, as the
            paper does.
    """

    coef: float = 0.1
    value_coef: float = 0.01
    entropy_coef: float = 0.0
    clip: float = 1.0
    min_samples: int = 64
    max_nlogp: float | None = None
    normalize: bool = True

    def __post_init__(self) -> None:
        self.coef = number("model.sil.coef", self.coef)
        self.value_coef = number("model.sil.value_coef", self.value_coef)
        self.entropy_coef = number("model.sil.entropy_coef", self.entropy_coef)
        self.clip = positive("model.sil.clip", self.clip)
        self.min_samples = count("model.sil.min_samples", self.min_samples)
        self.max_nlogp = positive_or_none("model.sil.max_nlogp", self.max_nlogp)


def imitation_error(log_prob: Tensor, advantage: Tensor, max_nlogp: float | None) -> Tensor:
    """Return -d log pi(a|s), where d is the clipped advantage  (eq. 2)."""
    return advantage * (-log_prob if max_nlogp is None else (-log_prob).clamp(max=max_nlogp))


def shortfall_error(shortfall: Tensor, clip: float) -> Tensor:
    """Return D^2 / 2 for D = (R - V)+  (eq. 3). It turns linear beyond `clip`, so that its gradient is clipped too."""
    return functional.huber_loss(shortfall, torch.zeros_like(shortfall), reduction="none", delta=clip)


def loss_weights(valid: Tensor, min_samples: int) -> Tensor:
    """Return each step's weight. After DDP's averaging, it is valid / max(valid steps of all ranks, min_samples)."""
    return valid * world_size() / stack_ranks(valid.sum()).sum().clamp(min=min_samples)
