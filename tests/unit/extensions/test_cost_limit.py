import pytest

from lit_ppo.features.cost_limit import CostLimit
from tests.helpers import attach


def multipliers(costs, **config):
    """Return the multiplier after each epoch. A cost of None stands for an epoch in which no episode ended."""
    signal, found = attach(CostLimit(**config), "cost", policy=None), []
    for cost in costs:
        signal.update({"env_steps": 0, "progress": 0} | ({} if cost is None else {"rollout/cost": cost}))
        found.append(signal.metrics()["lagrangian/multiplier"])
    return found


def test_the_multiplier_follows_the_excess_and_waits_through_an_epoch_with_no_episode():
    # The excesses are -0.2, 0.5, none, 0 and -1.
    config = {"cost_limit": 10, "learning_rate": 0.1, "multiplier_init": 0.5}
    assert multipliers([8, 15, None, 10, 0], damping=0, **config) == pytest.approx([0.48, 0.53, 0.53, 0.53, 0.43])
    assert multipliers([8, 15, None, 10, 0], damping=1, **config) == pytest.approx([0.28, 1.03, 1.03, 0.53, 0])


def test_a_long_time_under_the_limit_builds_up_no_credit():
    assert multipliers([5] * 99 + [20], cost_limit=10, learning_rate=0.1, damping=0)[-2:] == pytest.approx([0, 0.1])


def test_a_start_far_above_the_limit_winds_it_up_little_and_it_lets_go_once_under():
    # The excess is 0.98 of the first cost. Then the slack is 0.01 of that, but half of the limit.
    assert multipliers([100, 1], cost_limit=2, learning_rate=1, damping=1) == pytest.approx([1.96, 0.47])


def test_under_a_limit_of_0_it_never_falls_and_one_late_cost_moves_it_by_a_bounded_step():
    found = multipliers([0, 4] + [0] * 500 + [4], cost_limit=0, learning_rate=0.1, damping=0)
    assert found[:3] + found[-1:] == pytest.approx([0, 0.1, 0.1, 1.1])


def test_one_wild_cost_does_not_mute_the_next_ones():
    found = multipliers([10, 1e12] + [5] * 30, cost_limit=10, learning_rate=0.1, damping=0)
    assert found[1] == 1 and found[-1] == 0  # up by the capped excess, and down by about 0.05 an epoch


def test_rare_costs_that_average_above_the_limit_raise_it():
    assert multipliers(([0] * 9 + [12]) * 20, cost_limit=1, damping=0)[-2] > 0.5
