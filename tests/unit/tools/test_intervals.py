import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lit_ppo.tools.report.intervals import (
    estimate,
    interquartile_mean,
    mean,
    performance_profile,
    pooled_interquartile_mean,
    probability_of_improvement,
    stratified,
)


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


OURS = [np.array(own) for own in ([0.1, 0.9, 0.35, 0.5, 0.7], [0.2, 0.4, 0.4, 0.8, 1], [0, 0.3, 0.6, 0.65, 0.95])]
THEIRS = [
    np.array(own) for own in ([0.15, 0.3, 0.35, 0.45, 0.2], [0.1, 0.4, 0.5, 0.25, 0.6], [0.05, 0.3, 0.2, 0.7, 0.55])
]
TASKS = st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=7).map(np.array), min_size=2, max_size=2)


def test_the_statistics_across_tasks_equal_rliables():
    """The expected figures are from rliable 1.2.0, with 10,000 resamples or more."""
    centre = stratified(OURS, pooled_interquartile_mean)
    assert centre[0] == pytest.approx(0.52222222) and centre[1:] == pytest.approx([0.3389, 0.7167], abs=0.01)
    improvement = stratified(OURS + THEIRS, probability_of_improvement)
    assert improvement[0] == pytest.approx(2 / 3) and improvement[1:] == pytest.approx([0.4533, 0.8667], abs=0.015)
    profile = stratified(OURS, lambda tasks: performance_profile(tasks, np.array([0.25, 0.4, 0.75])))
    assert 15 * profile == pytest.approx(np.array([[12, 8, 4], [9, 4, 1], [15, 12, 7]]))


@given(TASKS, TASKS)
def test_they_equal_scipys_with_ties_and_unequal_numbers_of_runs(ours, theirs):
    assert pooled_interquartile_mean(ours) == pytest.approx(stats.trim_mean(np.concatenate(ours), 0.25))
    shares = [stats.mannwhitneyu(a, b).statistic / (len(a) * len(b)) for a, b in zip(ours, theirs, strict=True)]
    assert probability_of_improvement(ours + theirs) == pytest.approx(np.mean(shares))
    above = [1 - stats.ecdf(own).cdf.evaluate([2, 5]) for own in ours]
    assert performance_profile(ours, np.array([2, 5])) == pytest.approx(np.mean(above, axis=0))


def test_the_bootstrap_resamples_within_each_task_as_scipys_does():
    rng = np.random.default_rng(1)
    tasks = [rng.normal(centre, 1, size) for centre, size in ((0, 6), (3, 9), (50, 7))]
    reference = stats.bootstrap(
        tasks, lambda *own, axis: stats.trim_mean(np.concatenate(own, axis), 0.25, axis), method="percentile", rng=rng
    )
    assert stratified(tasks, pooled_interquartile_mean)[1:] == pytest.approx(reference.confidence_interval, abs=0.03)
