"""A MultiDiscrete whose choices differ greatly in size is computed at about its real size, and exactly."""

import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from torch.distributions import Categorical, kl_divergence

from lit_ppo.networks.distributions import Joint
from lit_ppo.networks.heads import MultiCategoricalHead

UNEVEN = [[2] * 500 + [2000], [3000, 2, 40, 3, 1, 33], [5, 700] + [3, 9] * 40]


@pytest.mark.parametrize("sizes", UNEVEN, ids=len)
def test_uneven_choices_are_independent_categoricals_at_most_twice_their_size(sizes):
    head, features = MultiCategoricalHead(MultiDiscrete(sizes), 4), 300 * torch.randn(2, 3, 4)
    mask = torch.cat([(torch.rand(3, size) < 0.5).index_fill(1, torch.tensor(size - 1), True) for size in sizes], 1)
    noise = head.noise((3,), torch.default_generator)
    assert noise.shape[1] <= 2 * sum(sizes)

    logits = head.output(features).masked_fill(~mask, -torch.inf)
    ours, others = (Joint({"action": head(own, mask)}, torch.zeros(3)) for own in features)
    expected, expected_others = ([Categorical(logits=part) for part in own.split(sizes, -1)] for own in logits)
    action = head.sample(ours.parts["action"], noise)
    log_prob = sum(part.log_prob(choice) for part, choice in zip(expected, action.T, strict=True))
    assert log_prob.isfinite().all()
    torch.testing.assert_close(ours.log_prob({"action": action}), log_prob, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.entropy(), sum(part.entropy() for part in expected), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.kl(others), sum(map(kl_divergence, expected, expected_others)), rtol=1e-4, atol=0)
    assert head.greedy(ours.parts["action"]).T.tolist() == [part.mode.tolist() for part in expected]


def test_uneven_choices_are_sampled_with_their_probabilities():
    head = MultiCategoricalHead(MultiDiscrete([2, 1500, 3]), 1)
    head.output.bias.data = torch.tensor([1, 3] + [1e-9] * 1498 + [1, 1] + [6, 3, 1]).log()
    samples = head.sample(head(torch.zeros(3000, 1), None), head.noise((3000,), torch.default_generator))
    found = (samples == torch.tensor([1, 1499, 0])).float().mean(0)
    torch.testing.assert_close(found, torch.tensor([0.75, 0.5, 0.6]), atol=0.03, rtol=0)
