import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis.strategies import floats

from lit_ppo import PPO
from lit_ppo.algorithms.losses import approx_kl, clipped_surrogate, is_clipped, value_error


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (1.5, -2, 3.0, 3.0), (0.5, 2, -1.0, -1.0), (0.5, -2, 1.6, 0)],
)
def test_the_surrogate_is_clipped_only_where_that_is_worse(ratio, advantage, loss, gradient):
    log_ratio = torch.tensor(math.log(ratio), requires_grad=True)
    result = clipped_surrogate(log_ratio, torch.tensor(float(advantage)), 0.2)
    result.backward()
    assert (result.item(), log_ratio.grad.item()) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    ("value", "options", "loss"),
    [
        (3, {}, 4),
        (3, {"huber_delta": 10}, 4),
        (2, {"huber_delta": 1}, 5),  # 2 x 1 x (3 - 1/2)
        (3, {"clip": 1}, 9),  # held at 2
        (-2, {"clip": 1}, 49),  # moving away is not excused
        (3, {"clip": 1, "huber_delta": 1}, 5),
    ],
)
def test_value_error_from_an_old_value_of_1_to_a_target_of_5(value, options, loss):
    assert value_error(torch.tensor(float(value)), torch.tensor(1.0), torch.tensor(5.0), **options).item() == loss


def decoupled(pi, proximal, behaviour, advantage, clip_range=0.2):
    """The loss, and its derivative by the log-prob."""
    log_prob, proximal, behaviour = torch.tensor([pi, proximal, behaviour], dtype=torch.float64).log()
    batch = SimpleNamespace(log_prob=behaviour, advantage=torch.tensor(advantage))
    loss = PPO(ewma={}, clip_range=clip_range).surrogate(batch, log_prob.requires_grad_(), proximal)
    return loss.item(), torch.autograd.grad(loss, log_prob)[0].item()


def test_the_decoupled_surrogate_clips_against_the_proximal_policy_and_weighs_by_the_one_that_acted():
    assert decoupled(0.4, 0.25, 0.5, advantage=1) == pytest.approx((-0.6, 0))
    assert decoupled(0.4, 0.25, 0.5, advantage=-1) == pytest.approx((0.8, 0.8))
    assert decoupled(0.1, 0.25, 0.5, advantage=-1) == pytest.approx((0.4, 0))


def test_its_weight_stops_at_100_but_its_gradient_goes_on():
    assert decoupled(0.5, 0.5, 1e-60, advantage=-1) == pytest.approx((100, 100))


@given(floats(0.02, 1), floats(0.02, 1), floats(-3, 3), floats(0.01, 3))
def test_with_the_policy_that_acted_as_the_proximal_one_it_is_ppos(pi, behaviour, advantage, clip_range):
    ratio = pi / behaviour
    expected = -min(ratio * advantage, min(max(ratio, 1 - clip_range), 1 + clip_range) * advantage)
    assert decoupled(pi, behaviour, behaviour, advantage, clip_range)[0] == pytest.approx(expected, abs=1e-5)


def test_diagnostics():
    log_ratio = torch.tensor([1.0, 2.0, 0.9, 0.7]).log()
    assert approx_kl(log_ratio)[:2].tolist() == pytest.approx([0, 1 - math.log(2)])
    assert is_clipped(log_ratio, 0.2).tolist() == [False, True, False, True]
