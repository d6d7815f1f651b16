import math

import pytest
import torch
from scipy.stats import truncnorm
from torch import nn
from torch.nn.functional import layer_norm

from examples.own_critic import Quantiles
from lit_ppo import BadInput, Body, ValueHead
from lit_ppo.features.categorical_value import CategoricalValue
from lit_ppo.features.residual import Residual
from tests import toy_envs
from tests.helpers import make_policy, step_of


def test_the_default_weights_are_drawn_in_the_order_actor_critic_action_value():
    torch.manual_seed(3)
    weights = make_policy(toy_envs.Sign, hidden_sizes=[5]).state_dict()
    torch.manual_seed(3)
    layers = {"actor.layers.0": (1, 5, 2**0.5), "critic.layers.0": (1, 5, 2**0.5)}
    layers |= {"action_heads.0.output": (5, 2, 0.01), "value_head": (5, 1, 1.0)}
    for name, (inputs, outputs, gain) in layers.items():
        assert weights[f"{name}.weight"].equal(nn.init.orthogonal_(nn.Linear(inputs, outputs).weight, gain))


def test_the_residual_body_projects_adds_its_blocks_and_ends_with_a_norm():
    body, x = Residual(3, [4, 4, 2]), torch.randn(7, 3)
    linears = [layer for layer in body.modules() if isinstance(layer, nn.Linear)]
    assert [layer.out_features for layer in linears] == [4, 16, 4, 16, 4, 2, 8, 2]
    project, up1, down1, up2, down2, project_again, up3, down3 = linears
    h = project(x)
    h = h + down1(up1(layer_norm(h, [4])).relu())
    h = project_again(h + down2(up2(layer_norm(h, [4])).relu()))
    h = h + down3(up3(layer_norm(h, [2])).relu())
    torch.testing.assert_close(body(x), layer_norm(h, [2]))


@pytest.mark.parametrize(("target", "centre"), [(0.3, 0.3), (-0.9, -0.9), (1e6, 3.0)])
def test_the_categorical_loss_is_the_cross_entropy_to_a_gaussian_of_three_quarters_of_a_bin(target, centre):
    head = CategoricalValue(2, bins=8, low=-1, high=3)
    std, logits = 0.75 * 0.5, torch.randn(8)
    gaussian = truncnorm((-1 - centre) / std, (3 - centre) / std, centre, std)
    shares = torch.tensor(gaussian.cdf(torch.arange(-1, 3.1, 0.5))).diff().float()
    torch.testing.assert_close(head.loss(logits, torch.tensor(target)), -shares @ logits.log_softmax(0))


def test_the_categorical_value_is_the_mean_of_the_bins_centres():
    logits = torch.tensor([0.5, 0.0, 0.25, 0.25]).log()
    assert CategoricalValue(2, bins=4, low=0, high=8).value(logits).item() == pytest.approx(0.5 + 1.25 + 1.75)


def test_the_examples_loss_is_least_at_the_quantiles():
    head, targets = Quantiles(2, quantiles=2), torch.arange(1.0, 103)
    prediction = torch.tensor([26.0, 77.0])  # a quarter and three quarters of the way
    least = head.loss(prediction, targets).mean()
    assert all(head.loss(prediction + step, targets).mean() > least for step in (*torch.eye(2), *-torch.eye(2)))
    assert head.loss(torch.zeros(2), torch.tensor(2.0)).item() == 1 and head.value(prediction) == 51.5


def test_without_a_critic_there_are_no_value_weights_and_the_values_are_0():
    policy = make_policy(toy_envs.Sign, value_head="none", memory="gru", memory_size=3)
    assert {name.split(".")[0] for name, _ in policy.named_parameters()} == {"actor", "action_heads"}
    assert policy.memory_shape == (1, 1, 3)
    assert policy(step_of([[[1.0], [2.0]]]), policy.blank_memory(2)).value.tolist() == [[0, 0]]


class Flattens(Body):
    def __init__(self, inputs):
        super().__init__()

    def forward(self, x):
        return x.flatten()


class Head(ValueHead):
    def __init__(self, features):
        super().__init__()
        self.output = nn.Linear(features, 1)

    def forward(self, features):
        return self.output(features)


class Broadcasts(Head):
    def loss(self, prediction, target):
        return (prediction - target[..., None]).square()


class Averages(Head):
    def value(self, prediction):
        return prediction.mean()


@pytest.mark.parametrize(
    ("network", "key"),
    [
        ({"body": Flattens}, "model.network.body"),
        ({"body": nn.Linear}, "model.network.body"),
        ({"critic": {"body": Flattens}}, "model.network.critic.body"),
        ({"body": "residual", "hidden_sizes": []}, "model.network.hidden_sizes"),
        ({"body": "residual", "hidden_sizes": [10_000]}, "model.network.hidden_sizes"),
        ({"value_head": Broadcasts}, "model.network.value_head: loss"),
        ({"value_head": Averages}, "model.network.value_head: value"),
        ({"value_head": "categorical"}, "model.normalize_values"),
        ({"value_head": {"class_path": "categorical", "init_args": {"low": 1, "high": 1}}}, "high"),
        ({"value_head": {"class_path": "categorical", "init_args": {"low": 0, "high": math.inf}}}, "high"),
    ],
)
def test_a_part_that_cannot_work_is_refused_by_its_key(network, key):
    with pytest.raises(BadInput, match=key):
        make_policy(toy_envs.Sign, normalize_values=False, **network)
