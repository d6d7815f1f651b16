from statistics import fmean

from lit_ppo.rollout.evaluation import Verdict
from lit_ppo.runs.callbacks.checkpoint import challenge


def kept(*evaluations, limit=None):
    """Return the index of the evaluation that is best.ckpt at the end. Each is its returns, or (returns, cost)."""
    best = winner = None
    for index, evaluation in enumerate(evaluations):
        returns, cost = evaluation if limit else (evaluation, 0)
        new = {"return": fmean(returns), "peak": returns, "cost": cost}
        if standing := challenge(new, best, {"cost": limit} if limit else {}):
            best, winner = standing, index
    return winner


def test_a_later_policy_is_kept_up_to_two_standard_errors_below():
    """Differences of d - 1 and d + 1 have a standard error of 1."""
    assert kept([10, 10], [7.1, 9.1]) == 1
    assert kept([10, 10], [6.9, 8.9]) == 0


def test_episodes_are_paired_by_their_seeds():
    assert kept([0, 100], [-1, 99]) == 0


def test_a_slow_decline_is_measured_from_the_peak():
    assert kept([10, 10], [8, 10], [8, 8], [6, 8]) == 1


def test_a_referees_verdict_takes_the_place_of_the_returns_but_not_of_a_limit():
    low, high = ({"return": value, "peak": [value], "cost": 0} for value in (0, 9))
    won, lost = (Verdict(is_best, champion=None, metrics={}) for is_best in (True, False))
    assert challenge(low, high, {}, won) == low
    assert challenge(high, low, {}, lost) is None
    assert challenge(high | {"cost": 8}, low, {"cost": 7}, won) is None


def test_a_policy_within_the_limit_beats_any_that_is_not():
    assert kept(([9], 8), ([1], 7), ([9], 7.5), limit=7) == 1
    assert kept(([9], 9), ([1], 8), ([9], 8.5), limit=7) == 1
