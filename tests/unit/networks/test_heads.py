import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from lit_ppo import Roller
from lit_ppo.networks.distributions import Categorical, Gaussian, Joint
from lit_ppo.networks.heads import CategoricalHead, GaussianHead, MultiCategoricalHead
from lit_ppo.rollout.roller import Actor
from tests import toy_envs
from tests.helpers import make_policy


def test_discrete_samples_have_the_right_frequencies_and_offset():
    head, probabilities = CategoricalHead(Discrete(3, start=-1), 1), torch.tensor([0.1, 0.2, 0.7])
    noise = head.noise((40_000,), torch.default_generator)
    actions = head.to_env(head.sample(Categorical(probabilities.log()), noise))
    assert [(actions == a).float().mean() for a in (-1, 0, 1)] == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_box_samples_have_the_right_mean_and_deviation():
    head = GaussianHead(Box(-1, 1, (1,)), 1, 0)
    noise = head.noise((40_000,), torch.default_generator)
    samples = head.sample(Gaussian(torch.tensor([3.0]), torch.tensor([0.5]).log()), noise)
    assert (samples.mean(), samples.std()) == pytest.approx((3, 0.5), abs=0.01)


def test_box_actions_are_rescaled_where_both_bounds_are_finite_then_clipped():
    huge = np.finfo(np.float32).max
    space = Box(np.array([100, 0, -np.inf, -huge], np.float32), np.array([200, np.inf, np.inf, huge], np.float32))
    actions = GaussianHead(space, 1, 0).to_env(torch.tensor([[0.5] * 4, [-3.0] * 4]))
    assert actions.tolist() == [[175, 0.5, 0.5, 0.5], [100, 0, -3, -3]]


def test_float64_bounds_hold_although_the_network_is_float32():
    space = Box(-0.1, 0.1, (1,), np.float64)
    assert all(a in space for a in GaussianHead(space, 1, 0).to_env(torch.tensor([[-9.0], [9.0]])).double().numpy())


def test_a_multi_discrete_has_one_joint_log_prob_and_a_mask_for_each_part():
    head = MultiCategoricalHead(MultiDiscrete([3, 4], start=[10, 0]), 1)
    head.output.bias.data = torch.tensor([1.0, 2, 7, 1, 1, 6, 2]).log()
    mask = torch.tensor([1, 0, 1, 0, 0, 1, 1], dtype=bool)  # leaves 1/8 and 7/8, then 3/4 and 1/4
    distribution = head(torch.zeros(40_000, 1), mask)
    samples = head.sample(distribution, head.noise((40_000,), torch.default_generator))

    actions, counts = head.to_env(samples).unique(dim=0, return_counts=True)
    joint = torch.tensor([3, 1, 21, 7]) / 32
    assert actions.tolist() == [[10, 2], [10, 3], [12, 2], [12, 3]]
    torch.testing.assert_close(counts / 40_000, joint, atol=0.01, rtol=0)
    few = Joint({"action": head(torch.zeros(4, 1), mask)}, like=torch.zeros(4))
    torch.testing.assert_close(few.log_prob({"action": samples.unique(dim=0)}), joint.log())
    torch.testing.assert_close(few.entropy()[0], -(joint * joint.log()).sum())
    few.entropy().sum().backward()
    assert torch.equal(head.output.bias.grad != 0, mask)


def test_a_multi_binary_is_a_coin_for_each_bit():
    head = MultiCategoricalHead(MultiBinary([2, 2]), 1)
    distribution = head(torch.zeros(1, 1), None)
    assert Joint({"action": distribution}, like=torch.zeros(1)).entropy().item() == pytest.approx(4 * np.log(2))
    assert head.to_env(head.greedy(distribution)).shape == (1, 2, 2)


def test_each_value_of_an_integer_box_gets_an_equal_share_of_the_range():
    actions = GaussianHead(Box(2, 5, (1,), np.int64), 1, 0).to_env(torch.linspace(-0.999, 0.999, 400)[:, None])
    assert [part.tolist() for part in actions.unique(return_counts=True)] == [[2, 3, 4, 5], [100] * 4]


def test_both_parts_of_a_lopsided_box_vary_from_the_first_rollout():
    space = Box(np.array([0, 100], np.float32), np.array([0.1, 200], np.float32))
    policy = make_policy(env := toy_envs.Drifting(Box(0, 1, (1,)), space))
    envs = toy_envs.vector("SameStep", 1, lambda: env)  # which checks the bounds
    actions = Roller(envs, Actor(policy, torch.default_generator)).roll(200).action["action"]
    assert (actions.std(0)[0] / torch.tensor([0.1, 100]) > 0.25).all()
