import math

import pytest
import torch

from lit_ppo.losses import approx_kl, clipped_surrogate, is_clipped, value_error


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


def test_diagnostics():
    log_ratio = torch.tensor([1.0, 2.0, 0.9, 0.7]).log()
    assert approx_kl(log_ratio)[:2].tolist() == pytest.approx([0, 1 - math.log(2)])
    assert is_clipped(log_ratio, 0.2).tolist() == [False, True, False, True]
