import itertools

import numpy as np
import pytest

from lit_ppo.tools.report.intervals import estimate, interquartile_mean, mean


@pytest.mark.parametrize(
    ("samples", "expected"),
    [([7], 7), ([0, 1, 11], 4), ([100, 1, 3, -50], 2), ([1, 2, 3, 7, 100], 4), ([0, 0, 1, 2, 3, 6, 90, 99], 3)],
)
def test_the_interquartile_mean(samples, expected):
    assert interquartile_mean(np.array(samples)) == expected


def test_the_interval_is_that_of_every_possible_resample():
    samples = [1, 2, 3, 7, 100]
    exact = [sum(sorted(draw)[1:4]) / 3 for draw in itertools.product(samples, repeat=5)]
    found = estimate(np.array(samples), interquartile_mean)
    assert np.percentile(exact, 2) <= found.low <= np.percentile(exact, 3)
    assert np.percentile(exact, 97) <= found.high <= np.percentile(exact, 98)
    assert found == estimate(np.array(samples[::-1]), interquartile_mean)


def test_with_many_samples_it_is_two_standard_errors_wide_and_with_one_there_is_none():
    assert estimate(np.arange(900) % 2, mean) == pytest.approx((0.5, 0.5 - 1.96 / 60, 0.5 + 1.96 / 60), abs=0.002)
    assert str(estimate(np.array([3.0]), mean)) == "3"
