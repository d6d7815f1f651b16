import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.support.moments import Moments


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.sampled_from([0, 1000]))
def test_merging_pieces_equals_taking_all_at_once(sizes, offset):
    samples = torch.randn(sum(sizes) + 2, 3, generator=torch.Generator().manual_seed(0)) + offset
    moments = Moments.empty((3,))
    for piece in samples.split([*sizes, 2]):
        moments = moments.merge(Moments.of(piece))
    assert moments.count.tolist() == [len(samples)] * 3
    torch.testing.assert_close(moments.mean, samples.double().mean(0), atol=1e-4, rtol=0)
    torch.testing.assert_close(moments.unbiased_std, samples.double().std(0), atol=1e-3, rtol=0)


def test_a_decayed_average_is_not_biased_towards_zero():
    moments = Moments.empty().merge(Moments.of(torch.tensor([6.0])), decay=0.5)
    assert (moments.mean.item(), moments.unbiased_std.item()) == (6, 0)
    moments = moments.merge(Moments.of(torch.tensor([12.0])), decay=0.5)
    assert (moments.mean.item(), moments.std.item() ** 2) == pytest.approx((10, 8))  # weights of 1/3 and 2/3


@pytest.mark.parametrize("value", [0.0, 0.1, -1e-40, 3e38])
def test_a_constant_has_no_deviation_at_all(value):
    samples = torch.full((1000, 3), value)
    moments = Moments.of(samples).merge(Moments.of(samples[:7]))
    assert (moments.mean.tolist(), moments.std.tolist()) == (samples[0].tolist(), [0, 0, 0])


def test_a_million_samples_lose_no_digits():
    samples = torch.rand(10**6, 2, generator=torch.Generator().manual_seed(0))
    moments = Moments.of(samples)
    torch.testing.assert_close(moments.mean, samples.double().mean(0), atol=0, rtol=1e-6)
    torch.testing.assert_close(moments.unbiased_std, samples.double().std(0), atol=0, rtol=1e-6)
