import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.algorithms.returns import GAE, discounted_returns


def gae(reward, value, ended, gamma, lam):
    """Return the advantages, after checking that the targets are those plus the values."""
    estimator = GAE()
    estimator.gae_lambda = lam
    advantage, target = estimator(reward, value, gamma * (~ended).to(reward), torch.zeros_like(reward))
    torch.testing.assert_close(target, advantage + value[:-1])
    return advantage


def reference(reward, value, ended, gamma, lam):
    """The definition: the sum of (gamma lambda)^k delta_{t+k}, to the end of the episode or of the rollout."""
    advantage = torch.zeros_like(reward)
    for env in range(reward.shape[1]):
        for start in range(len(reward)):
            for t in range(start, len(reward)):
                delta = reward[t, env] + (0 if ended[t, env] else gamma * value[t + 1, env]) - value[t, env]
                advantage[start, env] += (gamma * lam) ** (t - start) * delta
                if ended[t, env]:
                    break
    return advantage


@given(st.integers(1, 12), st.integers(1, 3), st.floats(0, 1), st.floats(0, 1), st.floats(0, 1), st.integers(0, 999))
def test_gae_equals_its_definition(steps, envs, gamma, lam, end_rate, seed):
    generator = torch.Generator().manual_seed(seed)
    reward, value = (torch.randn(n, envs, generator=generator, dtype=torch.float64) for n in (steps, steps + 1))
    ended = torch.rand(steps, envs, generator=generator) < end_rate
    torch.testing.assert_close(gae(reward, value, ended, gamma, lam), reference(reward, value, ended, gamma, lam))


@given(st.integers(0, 70), st.floats(0, 1), st.floats(0, 0.3), st.integers(0, 999))
def test_discounted_returns_equal_their_definition(steps, gamma, end_rate, seed):
    torch.manual_seed(seed)
    reward, ended = torch.randn(steps, 2, dtype=torch.float64), torch.rand(steps, 2) < end_rate
    expected = reference(reward, torch.zeros(steps + 1, 2), ended, gamma, 1)
    torch.testing.assert_close(discounted_returns(reward, gamma * (~ended).double()), expected)


def test_gae_by_hand():
    reward, value = torch.tensor([[1.0], [2], [4]]), torch.tensor([[1.0], [2], [3], [8]])
    ended = torch.tensor([[False], [True], [False]])
    # The deltas are 1, 0 and 5, and the 5 belongs to another episode.
    assert gae(reward, value, ended, 0.5, 0.5).flatten().tolist() == [1, 0, 5]
    # Without the ending, the second delta is 1.5.
    assert gae(reward, value, ended & False, 0.5, 0.5).flatten().tolist() == [1.6875, 2.75, 5]
