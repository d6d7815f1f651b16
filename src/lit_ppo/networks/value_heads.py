"""The built-in value heads, and reading any head's prediction."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from lit_ppo.networks.config import PolicyConfig
from lit_ppo.networks.layers import OutputLayer, trying
from lit_ppo.seams import ValueHead
from lit_ppo.support.errors import BadInput
from lit_ppo.support.plugins import build_plugin, find_plugin

KEY = "model.network.value_head"


class ScalarValue(OutputLayer, ValueHead):
    """Predicts the value itself, which PPO trains by its squared error."""

    def __init__(self, features: int) -> None:
        super().__init__(features, 1, gain=1.0)


class NoValue(ValueHead):
    """Stands where there is no critic. Every value is 0, and there is nothing to train."""

    def __init__(self, features: int) -> None:
        super().__init__()

    def forward(self, features: Tensor) -> Tensor:
        return features.new_zeros(features.shape[0], 1)

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(target)


def asks_for_critic(config: PolicyConfig) -> bool:
    return not issubclass(find_plugin(KEY, config.network.value_head, ValueHead)[0], NoValue)


def build_value_head(config: PolicyConfig, features: int) -> ValueHead:
    """Build the chosen head, and try it on [2, 3] steps, since a wrong shape would broadcast in silence."""
    head = build_plugin(KEY, config.network.value_head, ValueHead, features, normalize_values=config.normalize_values)
    with trying(KEY, head):
        prediction = head(torch.zeros(6, features))
        if prediction.shape[:-1] != (6,):
            raise BadInput(f"{KEY} must map [6, {features}] features to [6, K], not to {list(prediction.shape)}.")
        prediction, target = prediction.unflatten(0, (2, 3)), torch.zeros(2, 3)
        loss = head.loss(prediction, target) if has_own_loss(head) else target
        for method, result in {"value": head.value(prediction), "loss": loss}.items():
            if result.shape != target.shape:
                raise BadInput(f"{KEY}: {method} must give one number for each step, [2, 3], not {list(result.shape)}.")
    return head


def read_value(head: nn.Module, prediction: Tensor) -> Tensor:
    """Map [..., K] to [...]. A subclass of `PPO` may have put a plain module in the head's place, with K = 1."""
    return head.value(prediction) if isinstance(head, ValueHead) else prediction.squeeze(-1)


def has_own_loss(head: nn.Module) -> TypeGuard[ValueHead]:
    return isinstance(head, ValueHead) and type(head).loss is not ValueHead.loss
