import pytest
import torch
from torch import nn

from lit_ppo import PPO
from tests import toy_teams
from tests.helpers import assert_equal, train

SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 1, "num_minibatches": 2, "total_steps": 64}


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


def encoder(layer):
    return lambda space: nn.Sequential(nn.Linear(4, 8), layer(), nn.ReLU(inplace=True))


def weights(layer):
    torch.manual_seed(0)
    return train(PPO(network={"encoder": encoder(layer), "hidden_sizes": [8]}), **SMALL).model.state_dict()


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    return lambda: [text for text in caplog.messages if "first ratio" in text]


@pytest.mark.parametrize("layer", [lambda: nn.Dropout(0.05), lambda: nn.BatchNorm1d(8), Noise])
def test_a_layer_that_differs_in_the_updates_is_named_once_and_the_run_is_the_same(layer, notices, monkeypatch):
    checked = weights(layer)
    assert len(notices()) == 1 and f".1 ({type(layer()).__name__})" in notices()[0]
    monkeypatch.setattr("lit_ppo.runtime.lifecycle.warn_if_first_ratio_moves", lambda *_: None)
    assert_equal(checked, weights(layer))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"network": {"encoder": encoder(lambda: nn.Dropout().eval())}}, {}),
        ({"network": {"memory": "lstm"}, "ewma": {}}, {"trainer": {"precision": "bf16-mixed"}}),
        ({}, {"env": toy_teams.Crew, "multi_agent": {"method": "happo"}, "whole_episodes": True}),
    ],
)
def test_there_is_no_false_alarm(model, options, notices):
    train(PPO(**model), **SMALL, **options)
    assert not notices()
