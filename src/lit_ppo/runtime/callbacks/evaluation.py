"""Scoring the policy on separate envs."""

import math
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.utilities.seed import isolate_rng

from lit_ppo.core.types import Row
from lit_ppo.envs.infos import ALWAYS
from lit_ppo.envs.layers import time_limit
from lit_ppo.rollout.episodes import mean_stats, sum_stats
from lit_ppo.rollout.evaluation import MIN_STEPS, CannotEvaluate, Score, score_episodes
from lit_ppo.runtime.checks import rank_zero_warning
from lit_ppo.support.errors import BadInput, count, count_or_none


class Evaluation(Callback):
    """Evaluation on separate envs, with the same seeds each time.

    Args:
        every_steps: Env steps between evaluations; there is always one at the end. By default a tenth of the run.
        episodes: Episodes in an evaluation. 0 turns it off.
        deterministic: Take the likeliest action rather than a sampled one.
        max_steps: Where an episode that does not end is cut. By default at the env's time limit, five times the
            longest recent training episode or 1,000 steps, whichever is most, and at 100,000 at the latest.
        video: Record an episode at each evaluation, in the run's videos/ and in W&B. It needs the video extra.
    """

    is_monitored = False  # a callback that monitors a metric refuses an epoch in which it is missing
    is_provisional = False  # whether the last one cut episodes before any in training had shown how long they last
    _waits_until = 0  # the env steps before which only the last evaluation is made

    def __init__(
        self,
        every_steps: int | None = None,
        episodes: int = 10,
        deterministic: bool = True,
        max_steps: int | None = None,
        video: bool = False,
    ) -> None:
        self.every_steps = count_or_none("evaluation.every_steps", every_steps)
        self.episodes = count("evaluation.episodes", episodes, low=0, high=1_000_000)
        self.deterministic = deterministic
        self.max_steps = count_or_none("evaluation.max_steps", max_steps)
        self.video = video
        self._said: set[str] = set()
        if video and not episodes:
            raise BadInput("evaluation.video records evaluations, but evaluation.episodes is 0.")

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._said = set()
        if trainer.current_epoch == 0:  # a new run, unless a checkpoint is loaded next
            self._waits_until = 0

    def state_dict(self) -> dict[str, Any]:
        return {"waits_until": self._waits_until} if self._waits_until else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._waits_until = state_dict["waits_until"]

    def row(self, trainer: Any, model: Any, steps_before: int | None) -> Row:
        """Evaluate if that fell due in an epoch that began at `steps_before`, or if that is None."""
        data, steps = trainer.datamodule, trainer.datamodule.history.env_steps
        every = self.every_steps or math.ceil(data.total_steps / 10)
        is_waiting = not (self.every_steps or self.max_steps) and steps < self._waits_until
        is_due = (
            steps_before is None or data.progress >= 1 or (steps // every > steps_before // every and not is_waiting)
        )
        is_needed = self.is_monitored and "eval/return" not in trainer.callback_metrics
        if not (self.episodes and (is_due or is_needed)):
            self._warn_if_endless(data)
            return {}
        try:
            means, scores = self.play(model, data, data.val_dataloader()[0], "eval")
        except CannotEvaluate as problem:
            text = f"The run is not evaluated, since no env can be made beside the training envs: {problem}"
            self._say_once("envs", f"{text}\nTraining goes on. Set evaluation.episodes to 0 to stop trying.")
            return {}
        # Episodes that do not end would take most of the run, so training gets as many steps before the next.
        cut_steps = 0 if self.max_steps else int(sum(score.stats["length"] for score in scores if not score.ended))
        self._waits_until = cut_steps and steps + cut_steps
        self.is_provisional = bool(cut_steps) and not data.history.episodes
        return {**means}

    def play(self, model: Any, data: Any, first_seed: int, prefix: str) -> tuple[dict[str, float], list[Score]]:
        """Return the means to log, and each episode's score."""
        seeds, rules = range(first_seed, first_seed + self.episodes), (self.deterministic, self.max_steps)
        in_use = data.open_envs() if model.trainer.state.fn == "fit" else None
        scores = score_episodes(model.policy, data.env_maker, seeds, data.num_envs, *rules, in_use)
        if cut := [score.stats["length"] for score in scores if not score.ended]:
            which = f"{len(cut)} of {self.episodes} evaluation episodes"
            if self.max_steps:
                text = f"{which} were cut at evaluation.max_steps = {self.max_steps}; their return so far counts."
                rank_zero_warning(text)
            else:
                self._say_once(
                    "cut",
                    f"{which} did not end, and were cut at {max(cut):,} steps; their return so far counts. If the "
                    "task is not meant to go on, give it a time limit. evaluation.max_steps sets where they are cut.",
                )
        left_out = {"length", *ALWAYS} - model.signals.limits.keys()
        means = mean_stats(sum_stats(score.stats for score in scores))
        return {f"{prefix}/{name}": mean for name, mean in means.items() if name not in left_out}, scores

    def _warn_if_endless(self, data: Any) -> None:
        """Speak before the first evaluation, which in a long run may be hours away."""
        steps = data.collector.roller.vector_steps
        if steps >= MIN_STEPS and not (self._said or data.history.episodes or time_limit(data.open_envs())):
            self._say_once(
                "endless",
                f"No episode has ended in {steps:,} steps of each env, and no time limit was found. If the task is not "
                "meant to go on, give it one. Evaluation cuts episodes at evaluation.max_steps, or else at "
                f"{MIN_STEPS:,} steps.",
            )

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            rank_zero_warning(text)


def evaluation_of(trainer: Any) -> Evaluation | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Evaluation)), None)


def play_for_trainer(model: Any, first_seed: int, prefix: str) -> tuple[dict[str, float], list[Score]]:
    """Play for `validate`, `test` or `predict`, by the rules of the Trainer's `Evaluation` or else the default ones."""
    given = evaluation_of(model.trainer)
    evaluation = given if given and given.episodes else Evaluation()
    if model.trainer.state.fn != "fit":
        model.trainer.datamodule.close_envs()  # they only gave the spaces, and some envs can exist only once
    with isolate_rng():
        return evaluation.play(model, model.trainer.datamodule, first_seed, prefix)
