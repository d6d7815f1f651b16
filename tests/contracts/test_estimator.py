"""An `Estimator` sees an episode's end only as a discount of 0."""

import pytest
import torch

from tests.contracts.harness import Harness, assert_close, assert_shape, unchanged

pytestmark = pytest.mark.seams("Estimator")
T, B, END = 9, 4, 3


def inputs(steps=T, streams=B):
    """Every stream's episode ends at the step `END`."""
    discount = torch.full((steps, streams), 0.9)
    discount[END : END + 1] = 0
    reward, value = torch.randn(steps, streams), torch.randn(steps + 1, streams)
    return {"reward": reward, "value": value, "discount": discount, "log_ratio": 0.3 * torch.randn(steps, streams)}


@pytest.mark.parametrize("shape", [(T, B), (T, 1), (1, B)], ids=str)
def test_each_step_has_an_advantage_and_a_target(candidate, shape):
    result = Harness(candidate).plugin(*inputs(*shape).values())
    assert isinstance(result, tuple | list) and len(result) == 2, "forward must return (advantage, target)."
    assert_shape(result[0], shape, "The advantage", "[T, B]")
    assert_shape(result[1], shape, "The target", "[T, B]")


def test_nothing_leaks_across_a_zero_discount(candidate):
    estimator, given, later = Harness(candidate).plugin, inputs(), inputs()
    changed = [torch.cat([given[name][: END + 1], later[name][END + 1 :]]) for name in given]
    a, b = ([part[: END + 1] for part in estimator(*own)] for own in (given.values(), changed))
    assert_close(a, b, "An episode's results depend on the next episode. Multiply all that comes later by `discount`.")


def test_a_perfect_critic_is_its_own_target(candidate):
    estimator, (_, value, discount, log_ratio) = Harness(candidate).plugin, inputs().values()
    _, target = estimator(value[:-1] - discount * value[1:], value, discount, torch.zeros_like(log_ratio))
    problem = "Where V_t = r_t + discount_t V_{t+1} at every step, the target must be V_t, in the reward's units."
    assert_close(target, value[:-1], problem)


def test_a_higher_reward_gives_a_higher_advantage(candidate):
    estimator, (reward, *rest) = Harness(candidate).plugin, inputs().values()
    higher = reward.clone()
    higher[1, 0] += 1
    assert estimator(higher, *rest)[0][1, 0] > estimator(reward, *rest)[0][1, 0], (
        "Raising a step's reward did not raise its advantage. Is the sign right?"
    )


def test_the_inputs_are_not_changed(candidate):
    estimator, given = Harness(candidate).plugin, inputs()
    with unchanged("forward", **given):
        estimator(*given.values())
