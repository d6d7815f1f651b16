"""Scoring the policy on separate envs."""

import logging
import math
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.utilities.seed import isolate_rng

from lit_ppo.core.types import Row
from lit_ppo.envs.infos import ALWAYS
from lit_ppo.rollout.episodes import mean_stats, sum_stats
from lit_ppo.rollout.evaluation import Score, score_episodes
from lit_ppo.support.distributed import rank
from lit_ppo.support.errors import BadInput, count, count_or_none

log = logging.getLogger(__name__)


class Evaluation(Callback):
    """Evaluation on separate envs, with the same seeds each time.

    Args:
        every_steps: Env steps between evaluations; there is always one at the end. By default a tenth of the run.
        episodes: Episodes in an evaluation. 0 turns it off.
        deterministic: Take the likeliest action rather than a sampled one.
        max_steps: Where an episode that does not end is cut.
        video: Record an episode at each evaluation, in the run's videos/ and in W&B. It needs the video extra.
    """

    is_monitored = False  # a callback that monitors a metric refuses an epoch in which it is missing

    def __init__(
        self,
        every_steps: int | None = None,
        episodes: int = 10,
        deterministic: bool = True,
        max_steps: int = 100_000,
        video: bool = False,
    ) -> None:
        self.every_steps = count_or_none("evaluation.every_steps", every_steps)
        self.episodes = count("evaluation.episodes", episodes, low=0, high=1_000_000)
        self.deterministic = deterministic
        self.max_steps = count("evaluation.max_steps", max_steps)
        self.video = video
        if video and not episodes:
            raise BadInput("evaluation.video records evaluations, but evaluation.episodes is 0.")

    def row(self, trainer: Any, model: Any, steps_before: int | None) -> Row:
        """Evaluate if that fell due in an epoch that began at `steps_before`, or if that is None."""
        data = trainer.datamodule
        every = self.every_steps or math.ceil(data.total_steps / 10)
        is_due = steps_before is None or data.history.env_steps // every > steps_before // every or data.progress >= 1
        is_needed = self.is_monitored and "eval/return" not in trainer.callback_metrics
        if not (self.episodes and (is_due or is_needed)):
            return dict.fromkeys(name for name in ("eval/return", *model.epoch_log.row) if name.startswith("eval/"))
        return {**self.play(model, data, data.val_dataloader()[0], "eval")[0]}

    def play(self, model: Any, data: Any, first_seed: int, prefix: str) -> tuple[dict[str, float], list[Score]]:
        """Return the means to log, and each episode's score."""
        seeds = range(first_seed, first_seed + self.episodes)
        scores = score_episodes(model.policy, data.env_maker, seeds, data.num_envs, self.deterministic, self.max_steps)
        if (cut := sum(not score.ended for score in scores)) and rank() == 0:
            log.warning(
                f"{cut} of {self.episodes} evaluation episodes were cut at evaluation.max_steps = {self.max_steps}; "
                "their return so far counts."
            )
        left_out = {"length", *ALWAYS} - model.signals.limits.keys()
        means = mean_stats(sum_stats(score.stats for score in scores))
        return {f"{prefix}/{name}": mean for name, mean in means.items() if name not in left_out}, scores


def evaluation_of(trainer: Any) -> Evaluation | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Evaluation)), None)


def play_for_trainer(model: Any, first_seed: int, prefix: str) -> tuple[dict[str, float], list[Score]]:
    """Play for `validate`, `test` or `predict`, by the rules of the Trainer's `Evaluation` or else the default ones."""
    given = evaluation_of(model.trainer)
    evaluation = given if given and given.episodes else Evaluation()
    with isolate_rng():
        return evaluation.play(model, model.trainer.datamodule, first_seed, prefix)
