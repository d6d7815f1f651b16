import math

import pytest
import torch

from lit_ppo import PPO
from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.types import ReplayBatch
from tests import toy_envs
from tests.helpers import step_of


def loss_and_gradients(returns, actions, weight=None, probability=0.25, **sil):
    """For a policy that plays 0 with `probability` and a critic that says 1, from their output biases alone."""
    model, priorities = PPO(sil=sil, network={"hidden_sizes": []}), []
    model.build(Spec(toy_envs.Sign.observation_space, toy_envs.Sign.action_space))
    logits, value = model.policy.heads["action"].output.bias, model.policy.value_head.bias
    logits.data, value.data = torch.tensor([probability, 1 - probability]).log(), torch.ones(1)
    step, weight = step_of(torch.zeros(1, len(returns), 1)), torch.tensor([weight or [1.0] * len(returns)])
    action = {"action": torch.tensor([actions])}
    loss = model.sil_loss(ReplayBatch(step, None, action, torch.tensor([returns]), weight, priorities.append))
    loss.backward()
    return loss.item(), logits.grad.tolist(), value.grad.item(), priorities[0][0].tolist()


@pytest.mark.parametrize(("min_samples", "z"), [(1, 2), (64, 64)])
def test_the_loss_and_its_gradient_equal_a_worked_example(min_samples, z):
    settings = {"coef": 0.3, "value_coef": 0.2, "entropy_coef": 0.1, "clip": 1, "min_samples": min_samples}
    loss, logits, value, priorities = loss_and_gradients([1.5, 4, 0], [0, 1, 0], [1, 0.5, 0.9], **settings)
    # D is 0.5, 3 and 0, so d is 0.5, 1 and 0, and h(D) is 0.125, 2.5 and 0.
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    first, second = -0.5 * math.log(0.25) - 0.1 * entropy + 0.1 * 0.125, -math.log(0.75) - 0.1 * entropy + 0.1 * 2.5
    assert loss == pytest.approx(0.3 / z * (first + 0.5 * second))
    # For logit 0, -log pi has the slope pi_0 - [a = 0], and the entropy -pi_0 (ln pi_0 + H).
    slope = 0.5 * (0.25 - 1) + 0.5 * 0.25 + 0.1 * 1.5 * 0.25 * (math.log(0.25) + entropy)
    assert logits == pytest.approx([0.3 / z * slope, -0.3 / z * slope], rel=1e-5)
    assert value == pytest.approx(-0.3 / z * 0.1 * (0.5 + 0.5 * 1))
    assert priorities == [0.5, 1, 0]


def test_a_very_unlikely_action_that_did_well_becomes_likelier_unless_max_nlogp_is_set():
    assert loss_and_gradients([2.0], [0], probability=1e-4, coef=1, min_samples=1)[1][0] == pytest.approx(-0.9999)
    assert loss_and_gradients([2.0], [0], probability=1e-4, max_nlogp=5)[1] == [0, 0]


def test_a_return_that_does_not_beat_the_critic_gives_no_gradient():
    assert loss_and_gradients([1.0, -3], [0, 0], probability=1e-4, entropy_coef=1)[:3] == (0, [0, 0], 0)
