import pytest

from lit_ppo.features.ewma import Averages
from tests import toy_envs
from tests.helpers import make_policy


def test_the_average_corrects_its_bias():
    policy, found = make_policy(toy_envs.Aim), []
    averages = Averages(policy)
    for theta in (0, 1, 2):
        for weight in policy.parameters():
            weight.data.fill_(theta)
        averages.add(decay=0.5)
        found += averages.weights.unique().tolist()
    assert found == pytest.approx([0, 2 / 3, 10 / 7])
