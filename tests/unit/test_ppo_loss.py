import pytest
import torch

from lit_ppo import PPO
from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.types import Batch
from tests import toy_envs
from tests.helpers import step_of


@pytest.mark.parametrize("env", [toy_envs.Sign, toy_envs.Aim])
def test_the_loss_is_equation_9_over_the_active_steps(env):
    model = PPO(entropy_coef=0.3, value_coef=0.7, clip_range=0.1)
    model.build(Spec(env.observation_space, env.action_space))
    step = step_of(torch.randn(1, 6, 1))
    output = model.policy(step, None)
    joint, value = output.distribution, output.value
    part = joint.parts["action"]
    if env is toy_envs.Sign:
        reference = torch.distributions.Categorical(logits=part.logits)
    else:
        reference = torch.distributions.Independent(torch.distributions.Normal(part.mean, part.log_std.exp()), 1)
    action, ratio = reference.sample(), torch.tensor([[0.5, 0.95, 1.05, 1.5, 1.5, 9.0]])
    advantage, target = torch.tensor([[1.0, -1, 2, 3, -3, 99]]), torch.randn(1, 6)
    old_log_prob, weight = reference.log_prob(action) - ratio.log(), torch.tensor([[0.2] * 5 + [0]])

    loss = model.ppo_loss(Batch(step, None, {"action": action}, old_log_prob, value, target, advantage, weight))

    surrogate = (0.5 - 0.95 + 2 * 1.05 + 3 * 1.1 - 3 * 1.5) / 5
    expected = -surrogate + 0.7 * ((value - target)[0, :5] ** 2).mean() - 0.3 * reference.entropy()[0, :5].mean()
    torch.testing.assert_close(loss, expected)
