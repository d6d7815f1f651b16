"""Action distributions. The built-in ones are written out, since `torch.distributions` is slow on small batches."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor, distributions

from lit_ppo.types import Tensors

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
WIDEST_LOG_STD = math.log(2)  # most samples are then clipped to the bounds, so more noise would explore no more
FEW_CHOICES, MANY_LOGITS = 8, 2048


class Distribution(Protocol):
    """What a head gives for its part of the action. Any of `torch.distributions` will do."""

    def log_prob(self, action: Tensor, /) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class Categorical:
    """A categorical distribution over the last dimension of `logits`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self._log_probs: Tensor | None = None

    @property
    def log_probs(self) -> Tensor:
        if self._log_probs is None:  # `cached_property` holds a lock, which cannot be compiled
            self._log_probs = _log_softmax(self.logits)
        return self._log_probs

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def to_torch(self) -> distributions.Distribution:
        return distributions.Categorical(logits=self.logits, validate_args=False)  # checking would wait for a GPU


def gumbel_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw the noise which, added to the logits, makes the largest of them an exact sample."""
    uniform = torch.rand(*shape, generator=generator).clamp_(min=1e-20)
    return -(-uniform.log()).log()


class Categoricals:
    """Independent choices of very different sizes. Each of `groups` has logits of [..., choices, options].

    `order` lists the choices' indices, group after group, and `positions` is its inverse.
    """

    def __init__(self, groups: list[Categorical], order: Tensor, positions: Tensor) -> None:
        self.groups, self.order, self.positions = groups, order, positions

    @property
    def mode(self) -> Tensor:
        return self.join([group.mode for group in self.groups])

    def log_prob(self, action: Tensor) -> Tensor:
        parts = action.index_select(-1, self.order).split([group.logits.shape[-2] for group in self.groups], dim=-1)
        return self.join([group.log_prob(part) for group, part in zip(self.groups, parts, strict=True)])

    def entropy(self) -> Tensor:
        return self.join([group.entropy() for group in self.groups])

    def join(self, parts: list[Tensor]) -> Tensor:
        """Map a [..., choices] tensor for each group to one, in the action's order."""
        return torch.cat(parts, dim=-1).index_select(-1, self.positions)


class Gaussian:
    """A diagonal Gaussian over the last dimension of `mean`. `log_std` is broadcast to its shape."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = self.mode = mean
        self.log_std = log_std

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return torch.addcmul(-LOG_SQRT_2PI - self.log_std, z, z, value=-0.5).sum(-1)

    def entropy(self) -> Tensor:
        """Return the exact entropy. Above `WIDEST_LOG_STD` it has no gradient, so a bonus cannot widen it further."""
        log_std = torch.where(self.log_std < WIDEST_LOG_STD, self.log_std, self.log_std.detach())
        return (log_std + (0.5 + LOG_SQRT_2PI)).expand_as(self.mean).sum(-1)

    def to_torch(self) -> distributions.Distribution:
        return distributions.Normal(self.mean, self.log_std.exp(), validate_args=False)


class Joint:
    """The independent parts of an action, by path. Each method sums over the parts, and over the numbers in each.

    `like` is any tensor with one entry for each step.
    """

    def __init__(self, parts: Mapping[str, Distribution], like: Tensor) -> None:
        self.parts, self.like = parts, like

    def log_prob(self, action: Tensors) -> Tensor:
        return self._total([part.log_prob(action[name]) for name, part in self.parts.items()])

    def entropy(self) -> Tensor:
        return self._total([_entropy(part) for part in self.parts.values()])

    def kl(self, other: "Joint") -> Tensor:
        """Return KL(self || other)."""
        return self._total([_kl(part, other.parts[name]) for name, part in self.parts.items()])

    def _total(self, terms: list[Tensor]) -> Tensor:
        if not terms:  # the empty sum, for a central critic
            return torch.zeros_like(self.like, dtype=torch.float32)
        dims = self.like.dim()
        return reduce(torch.add, [term if term.dim() == dims else term.flatten(dims).sum(-1) for term in terms])


def _entropy(part: Distribution) -> Tensor:
    """Return the exact entropy, or where there is no formula, an unbiased estimate of it and of its gradient."""
    inner = part.base_dist if isinstance(part, distributions.Independent) else part
    has_formula = type(inner).entropy is not distributions.Distribution.entropy
    if has_formula or not isinstance(part, distributions.Distribution):
        return part.entropy()
    if part.has_rsample:
        return -part.log_prob(part.rsample())
    log_prob = part.log_prob(part.sample())
    return -log_prob.detach() * (log_prob - log_prob.detach()).exp()  # the score-function estimator


def _kl(p: Any, q: Any) -> Tensor:
    """Return the exact KL(p || q), or where there is no formula, an unbiased estimate of it and of its gradient."""
    if type(p) is type(q) is Categorical:  # torch's is infinite once a probability of q rounds to 0
        return (p.log_probs.exp() * (p.log_probs - q.log_probs)).sum(-1)
    if type(p) is type(q) is Categoricals:
        return p.join([_kl(*pair) for pair in zip(p.groups, q.groups, strict=True)])
    p, q = (part.to_torch() if hasattr(part, "to_torch") else part for part in (p, q))
    try:
        return distributions.kl_divergence(p, q)
    except NotImplementedError:
        log_p = p.log_prob(sample := p.sample())
        return (log_p - log_p.detach()).exp() * (log_p.detach() - q.log_prob(sample))


def _log_softmax(logits: Tensor) -> Tensor:
    """Return the log-softmax. A CPU is slow along a short last dimension, so that one is moved to the front."""
    if torch.compiler.is_compiling() or logits.shape[-1] >= FEW_CHOICES or logits.numel() < MANY_LOGITS:
        return logits.log_softmax(-1)
    return logits.movedim(-1, 0).log_softmax(0).movedim(0, -1)
