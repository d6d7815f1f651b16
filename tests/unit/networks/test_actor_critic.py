import math

import pytest
import torch

from tests import toy_envs
from tests.helpers import make_policy, step_of


def test_layers_start_orthogonal_with_ppos_gains():
    policy = make_policy(toy_envs.Sign)
    gains = {policy.actor.layers[3]: math.sqrt(2), policy.heads["action"].output: 0.01, policy.value_head: 1}
    for layer, gain in gains.items():
        torch.testing.assert_close(layer.weight @ layer.weight.T / gain**2, torch.eye(layer.out_features))
        assert not layer.bias.any()


@pytest.mark.parametrize("shared", [False, True])
def test_the_value_reaches_the_actors_layers_only_if_they_are_shared(shared):
    policy = make_policy(toy_envs.Sign, shared=shared)
    policy(step_of([[1.0]]), None).value.sum().backward()
    assert (policy.actor.layers[0].weight.grad is not None) == shared


def test_observation_statistics_skip_inactive_steps_wait_for_a_refresh_and_clip():
    inputs, obs = make_policy(toy_envs.Sign).inputs, {"obs": torch.tensor([[4.0], [8.0], [1000.0]])}
    inputs.observe(obs, active=torch.tensor([True, True, False]))
    assert inputs(obs)["obs"].flatten().tolist() == [4, 8, 10]
    inputs.refresh()
    assert inputs(obs)["obs"].flatten().tolist() == [-1, 1, 10]


def test_the_value_normalisers_variance_has_a_floor():
    normalizer = make_policy(toy_envs.Sign).value_normalizer
    normalizer.observe(torch.tensor([7.0, 7.0]))
    normalizer.refresh()
    assert normalizer.inverse(torch.tensor(1.0)).item() == pytest.approx(7.001)
