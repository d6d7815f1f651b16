"""Scoring the policy on separate envs."""

import logging
import math
from statistics import fmean
from typing import Any

from pytorch_lightning import Callback, Trainer

from lit_ppo.callbacks import data_of
from lit_ppo.data.scoring import Score, score_episodes
from lit_ppo.distributed import rank
from lit_ppo.envs.make import EnvMaker
from lit_ppo.errors import BadInput, count, count_or_none
from lit_ppo.metrics import team_means
from lit_ppo.networks.policy import Policy
from lit_ppo.seeding import Stream, derive_seed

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

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._steps_before = data_of(trainer).history.env_steps

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        data = data_of(trainer)
        every = self.every_steps or math.ceil(data.total_steps / 10)
        due = data.history.env_steps // every > self._steps_before // every or data.progress >= 1
        data.extra_metrics |= {name: None for name in ("eval/return", *data.extra_metrics) if name.startswith("eval/")}
        if due and self.episodes:
            data.stop_clock()
            # Lightning calls this before the module has looked for NaN, and a NaN action would hide the cause.
            pl_module.epoch_log.checked_means(pl_module, trainer.current_epoch + 1)
            scores = self.scores(pl_module.policy, data.env_maker, data.num_envs, data.seed)
            data.extra_metrics["eval/return"] = fmean(score.reward for score in scores)
            data.extra_metrics |= team_means("eval/return", [score.teams for score in scores if score.teams])
            if data.cost_limit is not None:
                data.extra_metrics["eval/cost"] = fmean(score.cost for score in scores)

    def scores(self, policy: Policy, maker: EnvMaker, most_envs: int, seed: int) -> list[Score]:
        first = derive_seed(seed, Stream.EVALUATION)
        seeds = range(first, first + self.episodes)
        scores = score_episodes(policy, maker, seeds, most_envs, self.deterministic, self.max_steps)
        if (cut := sum(score.teams is None for score in scores)) and rank() == 0:
            log.warning(
                f"{cut} of {self.episodes} evaluation episodes were cut at evaluation.max_steps = {self.max_steps}; "
                "their return so far counts."
            )
        return scores
