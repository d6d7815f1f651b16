"""Stopping a trial that is behind the others, by the median rule.

A trial gets its cutoffs when it begins, as part of its config. So it needs no connection to the study, and it stops at
the same step however often it is resumed.
"""

from collections.abc import Sequence
from itertools import accumulate
from statistics import median

from pytorch_lightning import Callback, LightningModule, Trainer

from lit_ppo.runs.callbacks.evaluation import evaluation_of
from lit_ppo.runs.internals import data_of, model_of

STAGES = 10  # runs are compared at their first evaluation in each tenth, since their epochs may differ in length
FIRST_STAGE = 5  # pruning sooner would favour large steps, which learn early but often collapse later
MIN_TRIALS = 5

Scores = dict[int, float]  # by stage


def stage_of(steps: float, total_steps: int) -> int:
    return int(STAGES * steps // total_steps)


def cutoffs_from(completed: Sequence[Scores]) -> list[float | None]:
    """Return for each stage the median score of the completed trials, or None if nothing is pruned there.

    A trial that skipped a stage's evaluation counts with the one before. Leaving it out would bias the median, since
    the trials with the longest episodes skip the most.
    """
    cutoffs: list[float | None] = [None] * STAGES
    for stage in range(FIRST_STAGE, STAGES):
        latest = [score for scores in completed if (score := _latest(scores, stage)) is not None]
        if len(latest) >= MIN_TRIALS:
            cutoffs[stage] = median(latest)
    return cutoffs


def _latest(scores: Scores, stage: int) -> float | None:
    return next((scores[earlier] for earlier in range(stage, -1, -1) if earlier in scores), None)


def pruned_at(scores: Scores, cutoffs: Sequence[float | None]) -> int | None:
    """Return the first stage at which the best score so far is below the cutoff."""
    for stage, best in zip(scores, accumulate(scores.values(), max), strict=True):
        if stage < len(cutoffs) and (cutoff := cutoffs[stage]) is not None and best < cutoff:
            return stage
    return None


class Pruning(Callback):
    """Ends the run once it is pruned. Trials' configs name this class."""

    def __init__(self, cutoffs: list[float | None]) -> None:
        self.cutoffs = cutoffs
        self.scores = Scores()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (evaluation := evaluation_of(trainer)) is not None:
            evaluation.required_tenth = FIRST_STAGE  # where pruning saves the most

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = data_of(trainer)
        if (score := model_of(trainer).epoch_log.row.get("eval/return")) is not None:
            self.scores.setdefault(stage_of(data.history.env_steps, data.total_steps), score)
        trainer.should_stop |= pruned_at(self.scores, self.cutoffs) is not None

    def state_dict(self) -> dict[str, Scores]:
        return {"scores": self.scores}

    def load_state_dict(self, state_dict: dict[str, Scores]) -> None:
        self.scores = dict(state_dict["scores"])
