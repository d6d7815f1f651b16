import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo import RunningMoments

POWERS = st.integers(-30, 30).map(lambda power: 10.0**power)


def batches(count, size=200):
    return list(torch.randn(count, size, generator=torch.Generator().manual_seed(0)))


def moments_of(all_batches, **options):
    statistics = RunningMoments(**options)
    for batch in all_batches:
        statistics.observe(batch)
    return statistics.mean.item(), statistics.std.item()


@given(scale=POWERS, offset=st.sampled_from([0, 3, -1000]))
def test_ordinary_samples_give_their_mean_and_deviation_in_any_unit(scale, offset):
    given = [scale * (batch + offset + index / 2) for index, batch in enumerate(batches(6))]
    samples = torch.cat(given).double().numpy()
    assert moments_of(given) == pytest.approx((samples.mean(), samples.std()), rel=1e-4, abs=0)


@given(scale=st.sampled_from([1e-20, 1]), wild=st.sampled_from([1e3, -1e6, 3e38]), when=st.integers(0, 9))
def test_one_wild_sample_hardly_moves_them_even_in_the_first_batch(scale, wild, when):
    given = [scale * batch for batch in batches(10)]
    given[when][7] = wild
    mean, std = moments_of(given)
    assert abs(mean) < 0.1 * scale and 0.9 * scale < std < 1.2 * scale


def test_a_first_batch_with_many_wild_samples_is_forgotten():
    given = batches(3)
    given[0][:50] = 1e9
    assert moments_of(given) == pytest.approx((0, 1), abs=0.1)


@pytest.mark.parametrize(("scale", "offset"), [(1e6, 0), (1e-6, 0), (1, 1e5)])
def test_a_lasting_change_is_followed(scale, offset):
    given = batches(20)
    mean, std = moments_of([*given[:5], *(scale * batch + offset for batch in given[5:])])
    assert abs(mean - offset) < 0.2 * scale and 0.7 * scale < std < 1.2 * scale


@pytest.mark.parametrize("ignores_rare", [False, True])
def test_a_rare_size_counts_from_its_third_batch_unless_it_is_ignored(ignores_rare):
    given = batches(30)
    for batch in given[9::10]:
        batch[0] = 1e4
    counted = np.sqrt(1 + 1e8 / 6000)  # one sample of 1e4 among 6,000
    assert moments_of(given, ignores_rare=ignores_rare)[1] == pytest.approx(1 if ignores_rare else counted, rel=0.05)
    assert moments_of(given[:-1], ignores_rare=ignores_rare)[1] == pytest.approx(1, rel=0.05)


def test_a_flag_that_is_seldom_set_is_no_outlier():
    flags = torch.zeros(1000)
    flags[3] = 1
    assert moments_of([torch.zeros(1000), flags]) == pytest.approx((1 / 2000, np.sqrt(1999) / 2000))


def test_a_slow_drift_is_not_taken_for_a_smaller_scale():
    ramp = torch.arange(4000.0)
    assert moments_of(ramp.split(4))[1] == pytest.approx(4000 / np.sqrt(12), rel=0.01)


def test_each_element_is_on_its_own_and_an_empty_batch_changes_nothing():
    statistics = RunningMoments((2,))
    for index, batch in enumerate(batches(4)):
        statistics.observe(torch.stack([batch, batch * (1e-9 if index else 1e9)], dim=1))
        statistics.observe(torch.zeros(0, 2))
    assert statistics.moments.count.tolist() == [800, 600]
    assert statistics.std.tolist() == pytest.approx([1, 1e-9], rel=0.1, abs=0)


def test_a_saved_state_goes_on_alike():
    given = batches(12)
    given = [*given[:3], *(1e4 * batch for batch in given[3:6]), *(1e-3 * batch for batch in given[6:])]
    statistics = RunningMoments()
    for batch in given:
        (statistics := _loaded(statistics.state_dict())).observe(batch)
    assert (statistics.mean.item(), statistics.std.item()) == moments_of(given)


def _loaded(state):
    statistics = RunningMoments()
    statistics.load_state_dict(state)
    return statistics
