"""Comparing methods across tasks, with the statistics of Agarwal et al. 2021."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lit_ppo.support.errors import BadInput, number, suggestion
from lit_ppo.tools.report import intervals
from lit_ppo.tools.report.groups import Group
from lit_ppo.tools.report.intervals import Estimate, stratified

ENOUGH_RUNS = 5  # with fewer, a bootstrap interval is much too narrow
THRESHOLDS, PROFILE_RESAMPLES = 101, 2000

Bounds = dict[str, tuple[float, float]]  # for each task, the scores that count as 0 and as 1


@dataclass
class Method:
    name: str
    runs: list[int]  # on each task
    interquartile_mean: Estimate
    profile: np.ndarray  # [3, thresholds]: the value and its interval
    improvement: Estimate | None  # over the baseline
    verdict: str


@dataclass
class Comparison:
    metric: str
    tasks: list[str]
    bounds: Bounds  # empty if the scores are not normalised
    baseline: str | None
    thresholds: np.ndarray
    methods: list[Method]
    left_out: list[str]  # the methods that lack finished runs on some task
    unfinished: Counter[str]  # how many of each method's runs are left out


def compare(groups: list[Group], metric: str, baseline: str | None, bounds: dict[str, Any] | None) -> Comparison | None:
    """Compare the methods that have finished runs on every task, if there is a baseline or more than one task."""
    scores: dict[str, dict[str, np.ndarray]] = {group.name: {} for group in groups}
    for group in groups:
        if any(run.is_finished for run in group.runs) and len(own := group.scores(metric)):
            scores[group.name][group.task] = own
    tasks = list(dict.fromkeys(group.task for group in groups if baseline in (None, group.name)))
    whole = {name: own for name, own in scores.items() if own.keys() >= set(tasks)}
    if baseline is not None and (baseline not in whole or len(whole) < 2):
        raise BadInput(
            f"--baseline needs finished runs with {metric} of the baseline and another method, on the same tasks. "
            "If one method has different settings on different tasks, give its groups one --label."
        )
    if not whole or (bounds is None and baseline is None and (len(tasks) < 2 or len(whole) < 2)):
        return None

    used = _checked(bounds, tasks) if bounds is not None else _ranges(whole, tasks) if len(tasks) > 1 else {}
    normalised = {name: [_normalised(own[task], used.get(task)) for task in tasks] for name, own in whole.items()}
    every_score = np.concatenate([own for by_task in normalised.values() for own in by_task])
    margin = 0.02 * (np.ptp(every_score) or 1.0)
    thresholds = np.linspace(every_score.min() - margin, every_score.max() + margin, THRESHOLDS)
    methods = [
        _method(name, own, thresholds, None if baseline in (None, name) else normalised[str(baseline)])
        for name, own in normalised.items()
    ]
    unfinished = Counter(own.name for own in groups if own.task in tasks for run in own.runs if not run.is_finished)
    left_out = [name for name in scores if name not in whole]
    return Comparison(metric, tasks, used, baseline, thresholds, methods, left_out, unfinished)


def _method(name: str, tasks: list[np.ndarray], thresholds: np.ndarray, baseline: list[np.ndarray] | None) -> Method:
    centre = Estimate(*stratified(tasks, intervals.pooled_interquartile_mean).tolist())
    profile = stratified(tasks, partial(intervals.performance_profile, thresholds=thresholds), PROFILE_RESAMPLES)
    improvement, verdict = None, ""
    if baseline is not None:
        improvement = Estimate(*stratified(tasks + baseline, intervals.probability_of_improvement).tolist())
        verdict = "higher" if improvement.low > 0.5 else "lower" if improvement.high < 0.5 else "too close to tell"
    if min(map(len, tasks + (baseline or []))) < ENOUGH_RUNS:
        verdict = "too few seeds to tell"
    return Method(name, [len(scores) for scores in tasks], centre, profile, improvement, verdict)


def _ranges(scores: dict[str, dict[str, np.ndarray]], tasks: list[str]) -> Bounds:
    by_task = {task: np.concatenate([own[task] for own in scores.values()]) for task in tasks}
    return {task: (float(own.min()), float(own.max())) for task, own in by_task.items()}


def _normalised(scores: np.ndarray, bounds: tuple[float, float] | None) -> np.ndarray:
    if bounds is None:
        return scores
    low, high = bounds
    if high == low:  # all runs may have solved the task, or none
        return np.full_like(scores, 0.5)
    return (scores - low) / (high - low)


def _checked(bounds: dict[str, Any], tasks: list[str]) -> Bounds:
    checked = {}
    for task in tasks:
        if task not in bounds:
            raise BadInput(f"--bounds has no entry for {task}.{suggestion(task, map(str, bounds.keys() - tasks))}")
        if not isinstance(pair := bounds[task], list) or len(pair) != 2 or pair[0] == pair[1]:
            raise BadInput(f"--bounds: {task} takes the two scores that count as 0 and as 1, such as [20, 500].")
        low, high = (number(f"--bounds: each score of {task}", value, -np.inf) for value in pair)
        checked[task] = low, high
    return checked
