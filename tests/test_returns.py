import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.algorithms.returns import discounted_returns, gae


def reference(reward, value, next_value, ended, gamma, lam):
    """The definition: the sum of (gamma lambda)^k delta_{t+k}, to the end of the episode or of the rollout."""
    advantage = torch.zeros_like(reward)
    for env in range(reward.shape[1]):
        for start in range(len(reward)):
            for t in range(start, len(reward)):
                delta = reward[t, env] + gamma * next_value[t, env] - value[t, env]
                advantage[start, env] += (gamma * lam) ** (t - start) * delta
                if ended[t, env]:
                    break
    return advantage


@given(st.integers(1, 12), st.integers(1, 3), st.floats(0, 1), st.floats(0, 1), st.floats(0, 1), st.integers(0, 999))
def test_gae_equals_its_definition(steps, envs, gamma, lam, end_rate, seed):
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randn(3, steps, envs, generator=generator, dtype=torch.float64)
    ended = torch.rand(steps, envs, generator=generator) < end_rate
    torch.testing.assert_close(gae(*numbers, ended, gamma, lam), reference(*numbers, ended, gamma, lam))


@given(st.integers(0, 70), st.floats(0, 1), st.floats(0, 0.3), st.integers(0, 999))
def test_discounted_returns_equal_their_definition(steps, gamma, end_rate, seed):
    torch.manual_seed(seed)
    reward, ended = torch.randn(steps, 2, dtype=torch.float64), torch.rand(steps, 2) < end_rate
    expected = reference(reward, reward * 0, reward * 0, ended, gamma, 1)
    torch.testing.assert_close(discounted_returns(reward, ended, gamma), expected)


def test_gae_by_hand():
    reward, value, next_value = torch.tensor([[1.0, 2, 4], [1, 2, 3], [2, 0, 8]]).unsqueeze(-1)
    ended = torch.tensor([[False], [True], [False]])
    # The deltas are 1, 0 and 5, and the 5 belongs to another episode.
    assert gae(reward, value, next_value, ended, 0.5, 0.5).flatten().tolist() == [1, 0, 5]
    assert gae(reward, value, next_value, ended & False, 0.5, 0.5).flatten().tolist() == [1.3125, 1.25, 5]
