"""Action distributions. `torch.distributions` would spend longer checking arguments than a small net takes to run.

A sample is a function of the distribution and of noise drawn beforehand. Without noise it is the likeliest action.
"""

import math
from functools import reduce

import torch
from torch import Tensor

from lit_ppo.batch import Tensors

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
FEW_CHOICES, MANY_LOGITS = 8, 2048


class Categorical:
    """Over the last dimension of `logits`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self._log_probs: Tensor | None = None

    @property
    def log_probs(self) -> Tensor:
        if self._log_probs is None:  # `cached_property` holds a lock, which cannot be compiled
            self._log_probs = _log_softmax(self.logits)
        return self._log_probs

    def sample(self, noise: Tensor | None) -> Tensor:
        """With Gumbel noise, the largest entry is an exact sample."""
        return (self.logits if noise is None else self.logits + noise).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class MultiCategorical(Categorical):
    """Independent choices, with `logits` of [..., parts, choices]."""

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action).sum(-1)

    def entropy(self) -> Tensor:
        return super().entropy().sum(-1)


class Gaussian:
    """Independent over the last dimension of `mean`."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, noise: Tensor | None) -> Tensor:
        return self.mean if noise is None else torch.addcmul(self.mean, self.log_std.exp(), noise)

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return -0.5 * (z * z).sum(-1) - (self.log_std + LOG_SQRT_2PI).sum()

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + LOG_SQRT_2PI)).sum().expand(self.mean.shape[:-1])


class Joint:
    """The independent parts of an action, by path. Log-probs and entropies are sums over the parts."""

    def __init__(self, parts: dict[str, Categorical | Gaussian]) -> None:
        self.parts = parts

    def sample(self, noise: Tensors | None) -> Tensors:
        return {name: part.sample(None if noise is None else noise[name]) for name, part in self.parts.items()}

    def log_prob(self, action: Tensors) -> Tensor:
        return reduce(torch.add, [part.log_prob(action[name]) for name, part in self.parts.items()])

    def entropy(self) -> Tensor:
        return reduce(torch.add, [part.entropy() for part in self.parts.values()])


class NoAction(Joint):
    """A critic with no actor gives this, so that every team's loss is the same code."""

    def __init__(self, zeros: Tensor) -> None:
        super().__init__({})
        self.zeros = zeros

    def log_prob(self, action: Tensors) -> Tensor:
        return self.zeros

    def entropy(self) -> Tensor:
        return self.zeros


class WhereActive:
    """One agent's part of a joint action, which counts for nothing at steps where the agent is absent."""

    def __init__(self, part: Categorical | Gaussian, active: Tensor) -> None:
        self.part, self.active = part, active

    def log_prob(self, action: Tensor) -> Tensor:
        return self.part.log_prob(action) * self.active

    def entropy(self) -> Tensor:
        return self.part.entropy() * self.active


def _log_softmax(logits: Tensor) -> Tensor:
    """A CPU vectorises along the last dimension, which is slow when that is short."""
    if torch.compiler.is_compiling() or logits.shape[-1] >= FEW_CHOICES or logits.numel() < MANY_LOGITS:
        return logits.log_softmax(-1)
    return logits.movedim(-1, 0).log_softmax(0).movedim(0, -1)
