"""Comparing methods across tasks, with the statistics of Agarwal et al. 2021."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lit_ppo.support.errors import BadInput, number, suggestion
from lit_ppo.tools.report.groups import Group
from lit_ppo.tools.report.intervals import (
    Estimate,
    performance_profile,
    pooled_interquartile_mean,
    probability_of_improvement,
    stratified,
)

ENOUGH_RUNS = 5  # with fewer, a bootstrap interval is much too narrow
THRESHOLDS, PROFILE_RESAMPLES = 101, 2000
FAILED = -np.inf  # a failed run's score

Bounds = dict[str, tuple[float, float]]  # for each task, the scores that count as 0 and as 1


@dataclass
class Method:
    name: str
    runs: list[int]  # on each task, the finished ones
    failures: int
    unfinished: int
    interquartile_mean: Estimate | None  # of the finished runs. None if all runs on some task have failed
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
    left_out: list[str]  # the methods that have no finished or failed run on some task


def compare(groups: list[Group], metric: str, baseline: str | None, bounds: dict[str, Any] | None) -> Comparison | None:
    """Compare the methods that have ended runs on every task, if there is a baseline or more than one task.

    A run that failed ranks below every score, since leaving it out would favour the unstable method.
    """
    scores: dict[str, dict[str, np.ndarray]] = {group.name: {} for group in groups}
    for group in groups:
        finished = group.scores(metric) if any(run.is_finished for run in group.runs) else np.zeros(0)
        if len(ended := np.concatenate([finished, np.full(group.failures, FAILED)])):
            scores[group.name][group.task] = ended
    tasks = list(dict.fromkeys(group.task for group in groups if baseline in (None, group.name)))
    whole = {name: by_task for name, by_task in scores.items() if by_task.keys() >= set(tasks)}
    if baseline is not None and (baseline not in whole or len(whole) < 2):
        raise BadInput(
            f"--baseline needs finished runs with {metric} of the baseline and another method, on the same tasks. "
            "If one method has different settings on different tasks, give its groups one --label."
        )
    has_scores = any(np.isfinite(by_task[task]).any() for by_task in whole.values() for task in tasks)
    if not has_scores or (bounds is None and baseline is None and (len(tasks) < 2 or len(whole) < 2)):
        return None

    ranges = {task: _range(whole, task) for task in tasks} if len(tasks) > 1 else {}
    used = ranges if bounds is None else {task: _checked(bounds, task, tasks) for task in tasks}
    normalised = {
        name: [_normalised(by_task[task], used.get(task)) for task in tasks] for name, by_task in whole.items()
    }
    every_score = np.concatenate([_finished(ended) for by_task in normalised.values() for ended in by_task])
    margin = 0.02 * (np.ptp(every_score) or 1.0)
    thresholds = np.linspace(every_score.min() - margin, every_score.max() + margin, THRESHOLDS)
    methods = []
    for name, by_task in normalised.items():
        unfinished = sum(group.unfinished for group in groups if group.name == name and group.task in tasks)
        other = None if baseline in (None, name) else normalised[str(baseline)]
        methods.append(_method(name, by_task, unfinished, thresholds, other))
    return Comparison(
        metric, tasks, used, baseline, thresholds, methods, left_out=[name for name in scores if name not in whole]
    )


def _method(
    name: str, tasks: list[np.ndarray], unfinished: int, thresholds: np.ndarray, baseline: list[np.ndarray] | None
) -> Method:
    finished = [_finished(scores) for scores in tasks]
    centre = Estimate(*stratified(finished, pooled_interquartile_mean).tolist()) if all(map(len, finished)) else None
    lowest = thresholds[0] - 1  # the bootstrap's arithmetic needs a finite number
    ranked = [np.maximum(scores, lowest) for scores in tasks]
    improvement, verdict = None, ""
    if baseline is not None:
        others = [np.maximum(scores, lowest) for scores in baseline]
        improvement = Estimate(*stratified(ranked + others, probability_of_improvement).tolist())
        verdict = "higher" if improvement.low > 0.5 else "lower" if improvement.high < 0.5 else "too close to tell"
    if min(map(len, tasks + (baseline or []))) < ENOUGH_RUNS:
        verdict = "too few seeds to tell"
    return Method(
        name=name,
        runs=[len(scores) for scores in finished],
        failures=sum(map(len, tasks)) - sum(map(len, finished)),
        unfinished=unfinished,
        interquartile_mean=centre,
        profile=stratified(ranked, partial(performance_profile, thresholds=thresholds), PROFILE_RESAMPLES),
        improvement=improvement,
        verdict=verdict,
    )


def _finished(scores: np.ndarray) -> np.ndarray:
    return scores[scores != FAILED]


def _range(scores: dict[str, dict[str, np.ndarray]], task: str) -> tuple[float, float]:
    finished = np.concatenate([_finished(by_task[task]) for by_task in scores.values()]).tolist()
    return min(finished, default=0.0), max(finished, default=1.0)


def _normalised(scores: np.ndarray, bounds: tuple[float, float] | None) -> np.ndarray:
    if bounds is None:
        return scores
    low, high = bounds
    scaled = np.full_like(scores, 0.5) if high == low else (scores - low) / (high - low)  # all may have solved it
    return np.where(scores == FAILED, FAILED, scaled)


def _checked(bounds: dict[str, Any], task: str, tasks: list[str]) -> tuple[float, float]:
    if task not in bounds:
        raise BadInput(f"--bounds has no entry for {task}.{suggestion(task, map(str, bounds.keys() - tasks))}")
    if not isinstance(pair := bounds[task], list) or len(pair) != 2 or pair[0] == pair[1]:
        raise BadInput(f"--bounds: {task} takes the two scores that count as 0 and as 1, such as [20, 500].")
    low, high = (number(f"--bounds: each score of {task}", value, -np.inf) for value in pair)
    return low, high
