"""The updates see the policy that acted, whatever layers the user's networks have."""

import pytest
import torch
from torch import nn

from lit_ppo import PPO, BadInput, Memory
from lit_ppo.networks.heads import CategoricalHead
from tests import toy_teams
from tests.helpers import Spy, train

# One step an epoch, so every ratio is a first one.
ONE_STEP = {"num_envs": 2, "rollout_steps": 16, "passes": 1, "num_minibatches": 1, "total_steps": 96}


class Noise(nn.Module):
    def __init__(self, is_always_on=True):
        super().__init__()
        self.is_always_on = is_always_on

    def forward(self, x):
        return x + 0.1 * torch.randn_like(x) if self.is_always_on or self.training else x


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def encoder(layer):
    return {"encoder": lambda space: nn.Sequential(nn.Linear(space.shape[0], 8), layer(), nn.ReLU(inplace=True))}


def memory(layer):
    class Mine(Memory):
        def __init__(self, inputs, size):
            super().__init__(inputs, size)
            self.cell, self.layer = nn.GRUCell(inputs, size), layer()

        def step(self, x, state):
            state = self.cell(x, state)
            return self.layer(state), state

    return {"memory": Mine}


def head(layer):
    class Mine(CategoricalHead):
        def __init__(self, space, features):
            super().__init__(space, features)
            self.layer = layer()

        def forward(self, features, mask):
            return super().forward(100 * self.layer(features), mask)

    return {"head": Mine}


@pytest.mark.parametrize(
    "network",
    [
        encoder(lambda: nn.Dropout(0.3)),
        encoder(lambda: nn.BatchNorm1d(8)),
        encoder(lambda: Noise(is_always_on=False)),
        memory(nn.Dropout),
        head(nn.Dropout),
    ],
)
def test_the_first_ratio_is_1_with_layers_that_have_a_training_mode(network):
    model = PPO(learning_rate=0.05, network=network, extra_losses={"magnet": {"rate": 1}})
    train(model, spy := Spy(), **ONE_STEP)
    assert max(row["ppo/approx_kl"] for row in spy.rows) < 1e-7
    assert spy.rows[0]["loss/magnet"] == pytest.approx(0, abs=1e-6)  # the magnet is still the policy
    assert all(layer.training for layer in model.modules())


def test_batch_norm_follows_its_inputs_from_epoch_to_epoch_unless_it_was_frozen():
    layers = {"encoder": lambda space: nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), nn.BatchNorm1d(1).eval())}
    model = PPO(normalize_observations=False, network=layers)
    train(model, env="tests.toy_envs.Constant", **ONE_STEP)
    follows, frozen = model.policy.actor.encoder.module
    assert (follows.running_mean.item(), frozen.running_mean.item()) == (1 - 0.5**3, 0)


@pytest.mark.parametrize(
    ("network", "layer", "data"),
    [
        (encoder(Noise), r"actor\.encoder\.1 \(Noise\) gives random", {}),
        (encoder(Noise), r"actor\.encoder\.1 \(Noise\)", {"env": toy_teams.Crew}),
        (encoder(lambda: nn.BatchNorm1d(8, track_running_stats=False)), r"\(BatchNorm1d\) .* other steps", {}),
        (encoder(Centred), r"\(Centred\) .* other steps", {}),
        (memory(Noise), r"actor\.memory\.layer \(Noise\)", {}),
        (head(Noise), r"action_heads\.0\.layer \(Noise\)", {}),
    ],
)
def test_a_layer_that_no_mode_makes_repeatable_is_named_before_any_update(network, layer, data):
    model = PPO(network=network)
    with pytest.raises(BadInput, match=layer):
        train(model, **ONE_STEP, **data)
    assert model.global_step == 0


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"network": {"critic": encoder(Noise)}}, {}),
        ({"network": {"memory": "lstm"}, "ewma": {}}, {"trainer": {"precision": "bf16-mixed"}}),
        ({"network": {"memory": "attention"}}, {}),
        ({}, {"env": toy_teams.Crew, "multi_agent": {"method": "happo"}, "whole_episodes": True}),
    ],
)
def test_there_is_no_false_alarm(model, options):
    assert train(PPO(**model), **ONE_STEP, **options).global_step
