"""The heads for Box actions, against torch's transformed distributions and Stable-Baselines3."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch.distributions import AffineTransform, Beta, Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from lit_ppo import BadInput
from lit_ppo.features.heads import BetaHead, BinsHead, GSDEHead, SquashedHead
from lit_ppo.networks.heads import GaussianHead
from lit_ppo.rollout.roller import Actor
from tests.helpers import make_policy, step_of
from tests.toy_envs import Aim

SPACE = Box(np.float32([-1, 0]), np.float32([1, 5]))


def trained(cls):
    """Return a head whose weights are far from their start, and features for it."""
    head = cls(SPACE, 3)
    for weight in head.parameters():
        weight.data.normal_(std=0.4)
    return head.requires_grad_(False), torch.randn(6, 3)


def entropy_on_a_grid(distribution):
    """Integrate -p log p over (-1, 1), on points that crowd towards the bounds."""
    grid = torch.linspace(-17, 17, 20_001, dtype=torch.float64).tanh()[:, None, None]
    log_prob = distribution.log_prob(grid)
    return -torch.trapezoid(log_prob.exp() * log_prob, grid.flatten(), dim=0).float()


def test_the_beta_head_is_a_beta_of_one_plus_softplus_stretched_over_the_bounds():
    head, features = trained(BetaHead)
    alpha, beta = (1 + head.output(features).double().exp().log1p()).chunk(2, -1)
    reference, ours = TransformedDistribution(Beta(alpha, beta), AffineTransform(-1, 2)), head(features, None)
    sample = ours.sample()
    assert_close(ours.log_prob(sample), reference.log_prob(sample.double()).float())
    assert_close(ours.entropy(), entropy_on_a_grid(reference), rtol=0, atol=1e-4)
    assert_close(head.to_env(head.greedy(ours))[:, 1], 5 * Beta(alpha, beta).mode[:, 1].float())
    assert ours.log_prob(torch.tensor([-1.0, 1.0])).isfinite().all()


def test_the_squashed_head_has_the_density_and_the_entropy_of_the_action_after_the_tanh():
    head, features = trained(SquashedHead)
    mean, log_std = head.output(features).double().chunk(2, -1)
    reference, ours = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()), head(features, None)
    sample = head.sample(ours, head.noise((6,), torch.Generator()))
    assert_close(ours.log_prob(sample), reference.log_prob(sample.double().tanh()).float(), rtol=0, atol=1e-4)
    assert_close(ours.entropy(), entropy_on_a_grid(reference), rtol=0, atol=5e-3)
    assert_close(head.to_env(sample)[:, 1], 2.5 * (1 + sample[:, 1].tanh()))
    assert ours.log_prob(torch.tensor([-30.0, 30.0])).isfinite().all()


def test_the_gsde_head_equals_stable_baselines3s_with_a_constant_feature():
    head, features = trained(GSDEHead)
    ours, padded = head(features, None), torch.cat([features, torch.ones(6, 1)], 1)
    reference = StateDependentNoiseDistribution(2, epsilon=0)
    reference.proba_distribution(head.output(features), head.log_std, padded)
    sample = head.sample(ours, noise := head.noise((6,), torch.Generator()))
    assert_close(ours.log_prob(sample).sum(-1), reference.log_prob(sample))
    assert_close(ours.entropy().sum(-1), reference.entropy())
    assert_close(sample, ours.mean + torch.bmm(padded[:, None], noise * head.log_std.exp())[:, 0])


def test_gsdes_noise_is_drawn_again_every_few_steps_for_each_env():
    env = Aim()
    actor = Actor(make_policy(env, head={"class_path": "gsde", "init_args": {"sample_every": 3}}), torch.Generator())
    step = step_of(np.ones((2, *env.observation_space.shape)))
    with torch.no_grad():
        samples = torch.stack([actor(step, None)[2]["sample"]["action"][:, 0] for _ in range(9)]).view(3, 3, 2)
    assert (samples == samples[:, :1]).all() and len(samples.unique()) == 6


def test_gsdes_first_deviation_is_log_std_init_for_features_of_size_1():
    assert_close(GSDEHead(SPACE, 50, log_std_init=-1)(torch.ones(1, 50), None).scale, torch.full((1, 2), 1 / math.e))
    with pytest.raises(BadInput, match="sample_every"):
        GSDEHead(SPACE, 3, sample_every=0)


def test_bins_are_evenly_spaced_from_bound_to_bound_and_an_action_goes_to_the_nearest():
    head, indices = BinsHead(SPACE, 3, bins=5), torch.arange(5)[:, None].expand(5, 2)
    assert_close(head.to_env(indices), torch.tensor([[-1, 0], [-0.5, 1.25], [0, 2.5], [0.5, 3.75], [1, 5]]))
    actions = torch.tensor([[[-0.76, 0.63], [0.24, 4.37], [-9, 9]]])
    assert head.from_env(actions).tolist() == [[[0, 1], [2, 3], [0, 4]]]
    with pytest.raises(BadInput, match="bins"):
        BinsHead(SPACE, 3, bins=1)


def test_each_number_of_the_action_has_a_softmax_of_its_own_over_the_bins():
    head, features = trained(BinsHead)
    probs = head.output(features[:1]).view(2, 11).softmax(-1)
    ours = head(features[:1].expand(40_000, 3), None)
    sample = head.sample(ours, head.noise((40_000,), torch.Generator()))
    assert_close(torch.nn.functional.one_hot(sample).float().mean(0), probs, rtol=0, atol=0.01)
    assert_close(ours.log_prob(sample), probs[[0, 1], sample].log())
    assert_close(head.greedy(ours)[0], probs.argmax(-1))


@pytest.mark.parametrize("cls", [GaussianHead, GSDEHead])
@pytest.mark.parametrize(("std", "slope"), [(1.9, 2.0), (2.1, 0.0)])
def test_the_entropy_is_exact_but_has_no_gradient_above_a_deviation_of_2(cls, std, slope):
    head = cls(SPACE, 3, log_std_init=math.log(std))
    entropy = head(torch.ones(1, 3), None).entropy().sum()
    entropy.backward()
    assert entropy.item() == pytest.approx(math.log(2 * math.pi * math.e * std**2))
    assert head.log_std.grad.sum().item() == pytest.approx(slope)
