"""The built-in value heads, and reading any head's prediction."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.networks.config import PolicyConfig
from lit_ppo.networks.layers import OutputLayer, count_outputs, evaluating, trying
from lit_ppo.seams import ValueHead
from lit_ppo.support.errors import BadInput
from lit_ppo.support.plugins import build_plugin, find_plugin

KEY = "model.network.value_head"


class ScalarValue(OutputLayer, ValueHead):
    """Predicts the value itself, which PPO trains by its squared error."""

    def __init__(self, features: int) -> None:
        super().__init__(features, 1, gain=1.0)

    def value(self, prediction: Tensor) -> Tensor:
        return prediction.squeeze(-1)  # as the mean, but free


class NoValue(ValueHead):
    """Stands where there is no critic. Every value is 0, and there is nothing to train."""

    def __init__(self, features: int) -> None:
        super().__init__()

    def forward(self, features: Tensor) -> Tensor:
        return features.new_zeros(features.shape[0], 1)

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(target)


def needs_critic_tower(spec: Spec, config: PolicyConfig) -> bool:
    """Return whether there is a critic with a tower of its own. Refuse the settings that contradict that."""
    network = config.network
    if network.shared and (spec.state is not None or not spec.has_critic):
        raise BadInput(
            "model.network.shared cannot be true when the critic sees more than the actor, as with "
            "data.critic_keys, a simulator's critic group, and any data.multi_agent.method but ippo."
        )
    if not issubclass(find_plugin(KEY, network.value_head, ValueHead)[0], NoValue):
        return spec.has_critic and not network.shared
    needs_critic = {
        "model.network.shared": network.shared,
        "model.network.critic": network.critic,
        "data.multi_agent.method happo": spec.action is None,
        f"The value head of {', '.join(config.value_heads)} (model.signals or model.lagrangian)": config.value_heads,
    }
    for setting in filter(needs_critic.get, needs_critic):
        raise BadInput(f"{setting} needs a critic, but {KEY} is none.")
    return False


def build_value_head(spec: Spec, config: PolicyConfig, features: int) -> ValueHead:
    """Build the chosen head, and try it on [3, 2] steps, since a wrong shape would broadcast in silence."""
    choice = config.network.value_head if spec.has_critic else NoValue
    head = build_plugin(KEY, choice, ValueHead, features, normalize_values=config.normalize_values)
    target = torch.zeros(3, 2)
    prediction = torch.zeros(3, 2, count_outputs(KEY, head, torch.zeros(2, features)))
    with trying(KEY), torch.no_grad(), evaluating(head):
        loss = head.loss(prediction, target) if has_own_loss(head) else target
        shapes = {"value": list(head.value(prediction).shape), "loss": list(loss.shape)}
    for method, shape in shapes.items():
        if shape != [3, 2]:
            raise BadInput(f"{KEY}: {method} must give one number for each step, [3, 2] here, but gave {shape}.")
    return head


def read_value(head: nn.Module, prediction: Tensor) -> Tensor:
    """Map [..., K] to [...]. A subclass of `PPO` may have put a plain module in the head's place, with K = 1."""
    return head.value(prediction) if isinstance(head, ValueHead) else prediction.squeeze(-1)


def has_own_loss(head: nn.Module) -> TypeGuard[ValueHead]:
    return isinstance(head, ValueHead) and type(head).loss is not ValueHead.loss
