import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from lit_ppo.networks.distributions import Categorical, Gaussian
from lit_ppo.networks.heads import BoxHead, DiscreteHead


def test_discrete_samples_have_the_right_frequencies_and_offset():
    head, probabilities = DiscreteHead(Discrete(3, start=-1), 1), torch.tensor([0.1, 0.2, 0.7])
    actions = head.to_env(Categorical(probabilities.log()).sample(head.noise((40_000,), torch.default_generator)))
    assert [(actions == a).float().mean() for a in (-1, 0, 1)] == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_box_samples_have_the_right_mean_and_deviation():
    noise = BoxHead(Box(-1, 1, (1,)), 1, 0).noise((40_000,), torch.default_generator)
    samples = Gaussian(torch.tensor([3.0]), torch.tensor([0.5]).log()).sample(noise)
    assert (samples.mean(), samples.std()) == pytest.approx((3, 0.5), abs=0.01)


def test_box_actions_are_rescaled_where_both_bounds_are_finite_then_clipped():
    huge = np.finfo(np.float32).max
    space = Box(np.array([100, 0, -np.inf, -huge], np.float32), np.array([200, np.inf, np.inf, huge], np.float32))
    actions = BoxHead(space, 1, 0).to_env(torch.tensor([[0.5] * 4, [-3.0] * 4]))
    assert actions.tolist() == [[175, 0.5, 0.5, 0.5], [100, 0, -3, -3]]


def test_float64_bounds_hold_although_the_network_is_float32():
    space = Box(-0.1, 0.1, (1,), np.float64)
    assert all(a in space for a in BoxHead(space, 1, 0).to_env(torch.tensor([[-9.0], [9.0]])).double().numpy())
