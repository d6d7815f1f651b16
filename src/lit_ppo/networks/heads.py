"""The built-in action heads, and the choice of a head for each part of an action."""

import math

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import Layout, choices_of, width_of
from lit_ppo.networks.config import NetworkConfig, check_weights
from lit_ppo.networks.distributions import Categorical, Categoricals, Distribution, Gaussian, gumbel_noise
from lit_ppo.networks.layers import OutputLayer
from lit_ppo.networks.policy import Policy
from lit_ppo.seams import ActionHead
from lit_ppo.support.errors import BadInput
from lit_ppo.support.plugins import build_plugin, find_plugin

KEY = "model.network.head"
POLICY_GAIN = 0.01  # starts the policy near uniform
ILLEGAL = -1e9  # a logit whose probability is exactly 0. -inf would make the entropy NaN
SMALL_PADDING = 4096  # so few padded logits cost less than computing several groups


class CategoricalHead(ActionHead):
    def __init__(self, space: Space, features: int) -> None:
        super().__init__(space, features)
        self.logit_count = sum(_choices(space))
        self.output = OutputLayer(features, self.logit_count, POLICY_GAIN)

    def forward(self, features: Tensor, mask: Tensor | None) -> Distribution:
        return Categorical(_masked(self.output(features), mask))

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return gumbel_noise((*shape, self.logit_count), generator)

    def sample(self, distribution: Categorical, noise: Tensor) -> Tensor:
        return (distribution.logits + noise).argmax(-1)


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


class MultiCategoricalHead(CategoricalHead):
    """Makes several independent choices. Those of similar size are computed together, padded with illegal options."""

    def __init__(self, space: MultiDiscrete | MultiBinary, features: int) -> None:
        super().__init__(space, features)
        sizes = torch.tensor(_choices(space))
        starts = sizes.cumsum(0) - sizes
        groups = _group_by_size(sizes.tolist())
        columns = [(group, torch.arange(int(sizes[group].max()))) for group in groups]
        self.shapes = [(len(group), len(column)) for group, column in columns]
        places = [(starts[group, None] + column).flatten() for group, column in columns]
        is_real = [(column < sizes[group, None]).flatten() for group, column in columns]
        self.is_real: Tensor = nn.Buffer(torch.cat(is_real), persistent=False)
        self.places: Tensor = nn.Buffer(
            torch.cat(places) * self.is_real, persistent=False
        )  # of each padded logit, in the output
        self.order: Tensor = nn.Buffer(
            torch.tensor([index for group in groups for index in group]), persistent=False
        )  # the choices' indices, group after group
        self.positions: Tensor = nn.Buffer(self.order.argsort(), persistent=False)  # of each choice, in that order
        self.logit_count = len(self.places)

    def forward(self, features: Tensor, mask: Tensor | None) -> Distribution:
        logits = _masked(_masked(self.output(features), mask).index_select(-1, self.places), self.is_real)
        groups = [Categorical(part) for part in self._split(logits)]
        return groups[0] if len(groups) == 1 else Categoricals(groups, self.order, self.positions)

    def sample(self, distribution: Categorical | Categoricals, noise: Tensor) -> Tensor:
        if isinstance(distribution, Categorical):
            return super().sample(distribution, noise.unflatten(-1, self.shapes[0]))
        pairs = zip(distribution.groups, self._split(noise), strict=True)
        return distribution.join([(group.logits + part).argmax(-1) for group, part in pairs])

    def _split(self, padded: Tensor) -> list[Tensor]:
        """Map [..., padded logits] to each group's [..., choices, widest]."""
        parts = padded.split([count * widest for count, widest in self.shapes], dim=-1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]


def build_heads(space: Space | None, features: int, network: NetworkConfig) -> dict[str, ActionHead]:
    """Build a head for each part of the action, by path, or one head if its class serves the whole Dict or Tuple."""
    chosen, _ = find_plugin(KEY, network.head, ActionHead)
    if space is None:
        return {}
    parts = Layout(space, "action").leaves
    if isinstance(space, Dict | Tuple) and isinstance(space, chosen.spaces):
        if chosen.to_env is ActionHead.to_env:
            raise BadInput(f"{KEY} serves the whole action, so it must define to_env and return the parts by path.")
        parts = {"action": space}

    heads = {}
    for name, part in parts.items():
        check_weights(features * width_of(part), f"data.env's action {name!r}")
        choice = network.head if isinstance(part, chosen.spaces or Space) else _default_head(name, part)
        heads[name] = build_plugin(KEY, choice, ActionHead, part, features, log_std_init=network.log_std_for(space))
        if isinstance(part, Box) and network.action_scale is not None:
            heads[name].scaler.set_scale(network.action_scale)
    return heads


def check_head_is_used(network: NetworkConfig, policy: Policy) -> None:
    chosen, _ = find_plugin(KEY, network.head, ActionHead)
    if chosen is not GaussianHead and not any(isinstance(part, chosen) for part in policy.modules()):
        kinds = " and ".join(kind.__name__ for kind in chosen.spaces)
        raise BadInput(f"{KEY}: {chosen.__name__} serves {kinds} actions, and data.env has none.")


def check_bounds_are_meant(policy: Policy) -> None:
    """Refuse to spread an untrained policy's actions over bounds so wide that they may stand for no limit."""
    for team, actor_critic in policy.actor_critics.items():
        for name, head in actor_critic.heads.items():
            scaler = head.scaler
            scales_by_itself = not type(head).to_env.__module__.startswith("lit_ppo.")
            is_a_guess = scaler.is_box and not (scaler.is_settled or scales_by_itself)
            if is_a_guess and (stretched := scaler.is_wide & (scaler.radius > 1)).any():
                low, high = scaler.low[stretched][0], scaler.high[stretched][0]
                raise BadInput(
                    f"The action {name!r}{f' of {team}' if team else ''} has the bounds {low:g} and {high:g}. If they "
                    "stand for no limit, add --model.network.action_scale 1, or the size of a typical action. If the "
                    f"whole range is meant, add --model.network.action_scale {scaler.radius[stretched].max():g}."
                )


def _default_head(name: str, space: Space) -> type[ActionHead]:
    heads = {Box: GaussianHead, Discrete: CategoricalHead, MultiDiscrete | MultiBinary: MultiCategoricalHead}
    for kind, head in heads.items():
        if isinstance(space, kind):
            return head
    raise BadInput(f"data.env: the action {name!r} is a {type(space).__name__}, which is not supported.")


def _group_by_size(sizes: list[int]) -> list[list[int]]:
    """Return the choices' indices in groups, so that padding each to its group's largest wastes little."""
    if len(sizes) * max(sizes) <= max(2 * sum(sizes), SMALL_PADDING):
        return [list(range(len(sizes)))]
    groups: dict[int, list[int]] = {}
    for index, size in enumerate(sizes):
        groups.setdefault((size - 1).bit_length(), []).append(index)
    return list(groups.values())


def _choices(space: Space) -> list[int]:
    return choices_of(space) or [2] * width_of(space)  # each bit of a MultiBinary is a choice of two


def _masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits if mask is None else torch.where(mask, logits, ILLEGAL)
