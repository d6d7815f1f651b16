"""The built-in action heads, and the choice of a head for each part of an action."""

import math
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor, nn

from lit_ppo.core.plugins import build_plugin, find_plugin
from lit_ppo.core.protocols import ActionHead
from lit_ppo.core.spaces import Layout, choices_of, width_of
from lit_ppo.networks.config import NetworkConfig, check_weights
from lit_ppo.networks.distributions import Categorical, Gaussian
from lit_ppo.networks.layers import OutputLayer
from lit_ppo.networks.policy import Policy
from lit_ppo.support.errors import BadInput

KEY = "model.network.head"
POLICY_GAIN = 0.01  # starts the policy near uniform
ILLEGAL = -1e9  # a logit whose probability is exactly 0. -inf would make the entropy NaN


class CategoricalHead(ActionHead):
    def __init__(self, space: Any, features: int) -> None:
        super().__init__(space, features)
        self.logits_shape: tuple[int, ...] = (sum(_choices(space)),)
        self.output = OutputLayer(features, *self.logits_shape, gain=POLICY_GAIN)

    def forward(self, features: Tensor, mask: Tensor | None) -> Categorical:
        return Categorical(_masked(self.output(features), mask))

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return -(-torch.rand(*shape, *self.logits_shape, generator=generator).clamp_(min=1e-20).log()).log()

    def sample(self, distribution: Categorical, noise: Tensor) -> Tensor:
        """With Gumbel noise added, the largest logit is an exact sample."""
        return (distribution.logits + noise).argmax(-1)


class MultiCategoricalHead(CategoricalHead):
    """Makes several independent choices. Each is padded with illegal options to the size of the largest."""

    places: Tensor
    is_real: Tensor

    def __init__(self, space: MultiDiscrete | MultiBinary, features: int) -> None:
        super().__init__(space, features)
        choices = torch.tensor(_choices(space))
        column = torch.arange(int(choices.max()))
        self.register_buffer("is_real", column < choices[:, None], persistent=False)
        places = ((choices.cumsum(0) - choices)[:, None] + column) * self.is_real  # [choices, widest] in the output
        self.register_buffer("places", places, persistent=False)
        self.logits_shape = tuple(places.shape)

    def forward(self, features: Tensor, mask: Tensor | None) -> Categorical:
        logits = _masked(self.output(features), mask).index_select(-1, self.places.flatten())
        return Categorical(_masked(logits.unflatten(-1, self.logits_shape), self.is_real))


class GaussianHead(ActionHead):
    spaces = (Box,)

    def __init__(self, space: Box, features: int, log_std_init: float = 0.0) -> None:
        super().__init__(space, features)
        self.output = OutputLayer(features, math.prod(space.shape), POLICY_GAIN)
        self.log_std = nn.Parameter(torch.full((self.output.out_features,), float(log_std_init)))

    def forward(self, features: Tensor, mask: Tensor | None) -> Gaussian:
        return Gaussian(self.output(features), self.log_std)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn(*shape, self.output.out_features, generator=generator)

    def sample(self, distribution: Gaussian, noise: Tensor) -> Tensor:
        return torch.addcmul(distribution.mean, distribution.log_std.exp(), noise)


def build_heads(space: Space, features: int, network: NetworkConfig) -> dict[str, ActionHead]:
    """Build a head for each part of the action, by path, or one head if its class serves the whole Dict or Tuple."""
    serves, heads = find_plugin(KEY, network.head, ActionHead)[0].spaces, {}
    is_whole = isinstance(space, Dict | Tuple) and isinstance(space, serves)
    for name, part in ({"action": space} if is_whole else Layout(space, "action").leaves).items():
        check_weights(features * width_of(part), f"data.env's action {name!r}")
        choice: Any = GaussianHead if isinstance(part, Box) else MultiCategoricalHead
        if not serves or isinstance(part, serves):
            choice = network.head
        elif isinstance(part, Discrete):
            choice = CategoricalHead
        elif not isinstance(part, Box | MultiDiscrete | MultiBinary):
            raise BadInput(f"data.env: the action {name!r} is a {type(part).__name__}, which is not supported.")
        heads[name] = build_plugin(KEY, choice, ActionHead, part, features, log_std_init=network.log_std_init)
        if isinstance(part, Box) and network.action_scale is not None:
            heads[name].scaler.set_scale(network.action_scale)
    if is_whole and type(heads["action"]).to_env is ActionHead.to_env:
        raise BadInput(f"{KEY} serves the whole action, so it must define to_env and return the parts by path.")
    return heads


def check_head_is_used(network: NetworkConfig, policy: nn.Module) -> None:
    cls = find_plugin(KEY, network.head, ActionHead)[0]
    if cls is not GaussianHead and not any(isinstance(part, cls) for part in policy.modules()):
        kinds = " and ".join(kind.__name__ for kind in cls.spaces)
        raise BadInput(f"{KEY}: {cls.__name__} serves {kinds} actions, and data.env has none.")


def describe_wide_bounds(policy: Policy) -> str | None:
    """Return a warning if the first actions spread over bounds so wide that they probably mean "no bound"."""
    for team, own in policy.actor_critics.items() if policy.config.network.action_scale is None else ():
        for name, head in own.heads.items():
            scaler = head.scaler
            if not scaler.is_box or type(head).to_env is not ActionHead.to_env:
                continue
            if (stretched := scaler.is_wide & (scaler.radius > 1)).any():
                low, high = scaler.low[stretched][0], scaler.high[stretched][0]
                return (
                    f"The action {name!r}{f' of {team}' if team else ''} has the bounds {low:g} and {high:g}, and the "
                    "first actions spread over all of that. If the bounds stand for no limit, little will be learned: "
                    "start a new run with --model.network.action_scale 1, or the size of a typical action. If the "
                    f"whole range is meant, set it to {scaler.radius[stretched].max():g} to silence this warning."
                )
    return None


def _choices(space: Any) -> list[int]:
    return choices_of(space) or [2] * math.prod(space.shape)  # each bit of a MultiBinary is a choice of two


def _masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits if mask is None else torch.where(mask, logits, ILLEGAL)
