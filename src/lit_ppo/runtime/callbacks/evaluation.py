"""Scoring the policy on separate envs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, get_args

from gymnasium.vector import VectorEnv
from pytorch_lightning import Callback
from pytorch_lightning.utilities.seed import isolate_rng

from lit_ppo.core.types import Row
from lit_ppo.envs.infos import ALWAYS
from lit_ppo.envs.layers import time_limit
from lit_ppo.envs.make import MAX_ENVS, EnvMaker
from lit_ppo.multiagent.turns.champion import Champion
from lit_ppo.multiagent.turns.match import against
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.episodes import mean_stats, sum_stats
from lit_ppo.rollout.evaluation import MIN_STEPS, MakePlayer, Player, Score, score_episodes
from lit_ppo.rollout.evaluation_envs import CannotEvaluate, can_be_lent, envs_needed
from lit_ppo.runtime.building import env_check
from lit_ppo.runtime.checks import rank_zero_warning
from lit_ppo.support.distributed import rank, world_size
from lit_ppo.support.errors import BadInput, choice, count, count_or_none
from lit_ppo.support.seeding import seed_globals

Opponent = Literal["random", "self"]


class Evaluation(Callback):
    """Evaluation on separate envs, with the same seeds each time.

    Args:
        every_steps: The env steps between evaluations, by default a tenth of the run. There is always one at the end.
        episodes: The number of episodes in an evaluation. 0 turns evaluation off.
        deterministic: Take the likeliest action rather than a sampled one.
        max_steps: Cut an episode after this many steps. The default is the largest of the env's time limit, five times
            the longest recent training episode, and 1,000, but at most 100,000.
        video: Record an episode at each evaluation, in the run's videos/ and in W&B. It needs the video extra.
        env: The env to evaluate on, if it is not `data.env`. It needs the same spaces.
        env_kwargs: Arguments that are merged into `data.env_kwargs`. If `env` is another env, they replace those.
        wrappers: The wrappers to use instead of `data.wrappers`.
        num_envs: The number of envs in each process. By default it is as many as needed, up to `data.num_envs`.
        opponent: Who controls the other players in a turn-based game. `random` picks random legal moves. `self` is
            the policy itself, which suits a cooperative game.
    """

    is_monitored = False  # whether a callback monitors an `eval/` metric, and would raise before it is first logged
    is_provisional = False  # whether the last evaluation cut episodes before any training episode had ended
    has_borrowed = False  # whether the last evaluation was played in the training envs
    _waits_until = 0  # periodic evaluations are skipped until this many env steps

    def __init__(
        self,
        every_steps: int | None = None,
        episodes: int = 10,
        deterministic: bool = True,
        max_steps: int | None = None,
        video: bool = False,
        env: str | Callable[..., Any] | None = None,
        env_kwargs: dict | None = None,
        wrappers: list[str | dict | Callable[..., Any]] | None = None,
        num_envs: int | None = None,
        opponent: Opponent = "random",
    ) -> None:
        self.every_steps = count_or_none("evaluation.every_steps", every_steps)
        self.episodes = count("evaluation.episodes", episodes, low=0, high=1_000_000)
        self.deterministic = deterministic
        self.max_steps = count_or_none("evaluation.max_steps", max_steps)
        self.video = video
        self.env, self.env_kwargs, self.wrappers = env, env_kwargs, wrappers
        self.num_envs = None if num_envs is None else count("evaluation.num_envs", num_envs, high=MAX_ENVS)
        self.has_own_envs = any(own is not None for own in (env, env_kwargs, wrappers, num_envs))
        self.opponent = choice("evaluation.opponent", opponent, get_args(Opponent))
        self.champion = Champion()
        self._said: set[str] = set()
        if video and not episodes:
            raise BadInput("evaluation.video records evaluations, but evaluation.episodes is 0.")

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._said = set()
        if trainer.current_epoch == 0:  # a new run, unless a checkpoint is loaded next
            self._waits_until, self.champion = 0, Champion()
        if stage == "fit":
            self.check(pl_module, trainer.datamodule, trainer.world_size)

    def maker(self, training: EnvMaker) -> EnvMaker:
        """Return the maker of the training envs, changed where this evaluation differs."""
        maker = replace(training, kwargs=training.kwargs | (self.env_kwargs or {}))
        if self.env not in (None, training.env):
            kwargs = training.kwargs if self.env_kwargs is None else self.env_kwargs
            maker = replace(maker, env=self.env, kwargs=kwargs, is_lenient=True)
        if self.num_envs and "num_envs" in maker.kwargs:
            maker = replace(maker, kwargs=maker.kwargs | {"num_envs": self.num_envs})
        return maker if self.wrappers is None else replace(maker, wrappers=tuple(self.wrappers))

    def check(self, model: Any, data: Any, ranks: int) -> None:
        """Make any envs that have settings of their own, so that bad ones are refused before training."""
        if self.episodes and self.has_own_envs and data.evaluation_envs.envs is None:
            try:
                with isolate_rng():
                    envs = self.maker(data.env_maker).vector(self._size(data, ranks), env_check(model.policy))
            except BadInput as error:
                raise BadInput(f"With the evaluation's own env settings: {error}") from error
            data.evaluation_envs.keep(envs, data.open_envs())

    def state_dict(self) -> dict[str, Any]:
        state = {"waits_until": self._waits_until, "champion": self.champion.saved}
        return {name: value for name, value in state.items() if value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._waits_until, self.champion.saved = state_dict.get("waits_until", 0), state_dict.get("champion")

    def player(self, policy: Policy) -> MakePlayer:
        """Return how the policy plays: against the opponent in a turn-based game, and otherwise alone."""
        return against(self.opponent, policy)

    def row(self, trainer: Any, model: Any, steps_before: int | None) -> Row:
        """Evaluate if an evaluation is due in the epoch that began at `steps_before`. None forces one."""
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
            envs, self.has_borrowed = self._open(model, data), False
        except CannotEvaluate as problem:
            envs, self.has_borrowed = data.open_envs(), True
            if not self._may_borrow(model, data, problem, is_last=steps_before is None or data.progress >= 1):
                return {}
        means, scores = self.play(model, data, envs, data.val_dataloader()[0], "eval")
        self.champion.has_changed = False
        # If all players always tie, as in a cooperative game, a match against the best policy would decide nothing.
        if self.player(model.policy) is not Player and any(score.stats["margin"] for score in scores):
            seeds = range(first := data.val_dataloader()[0], first + self.episodes)
            means["eval/margin_over_best"] = self.champion.challenge(model.policy, envs, seeds, self.max_steps)
        if self.has_borrowed:  # in case the Trainer goes on
            data.collector.drop_unfinished()
            data.collector.start_episodes()
        # Endless episodes could take most of the run's time, so train for as many steps before evaluating again.
        cut_steps = 0 if self.max_steps else int(sum(score.stats["length"] for score in scores if not score.ended))
        self._waits_until = cut_steps and steps + cut_steps
        self.is_provisional = bool(cut_steps) and not data.history.episodes
        return {**means}

    def play(
        self, model: Any, data: Any, envs: VectorEnv, first_seed: int, prefix: str
    ) -> tuple[dict[str, float], list[Score]]:
        """Return the means to log, and each episode's score."""
        seeds, rules = range(first_seed, first_seed + self.episodes), (self.deterministic, self.max_steps)
        player = self.player(model.policy)
        scores = score_episodes(model.policy, envs, seeds, *rules, data.env_maker.info_keys, player=player)
        if cut := [score.stats["length"] for score in scores if not score.ended]:
            which = f"{len(cut)} of {self.episodes} evaluation episodes"
            if self.max_steps:
                text = f"{which} were cut at evaluation.max_steps = {self.max_steps}; their return so far counts."
                rank_zero_warning(text)
            else:
                self._say_once(
                    "cut",
                    f"{which} did not end, and were cut at {max(cut):,} steps; their return so far counts. If the "
                    "task should end, give it a time limit. evaluation.max_steps sets where they are cut.",
                )
        if player is not Player:
            scores = self._checked_match(model, envs, seeds, scores, data.env_maker.info_keys)
        left_out = {"length", *ALWAYS} - model.signals.limits.keys()
        means = mean_stats(sum_stats(score.stats for score in scores))
        return {f"{prefix}/{name}": mean for name, mean in means.items() if name not in left_out}, scores

    def envs_for_trainer(self, model: Any, data: Any) -> VectorEnv:
        """Return the envs for `validate`, `test` or `predict`. Outside a fit, the training envs may be reused."""
        if model.trainer.state.fn == "fit":
            return self._open(model, data)
        if not self.has_own_envs and can_be_lent(data.open_envs(), model.policy):
            return data.open_envs()
        data.close_envs()  # some envs can exist only once
        return data.evaluation_envs.open(self.maker(data.env_maker), model.policy, self._size(data, world_size()))

    def _checked_match(self, model: Any, envs: VectorEnv, seeds: range, scores: list[Score], keys: dict) -> list[Score]:
        """Point out a cooperative game. Measure a limited cost with the policy in all seats, as training does."""
        if any(score.stats["return"] for score in scores) and not any(score.stats["margin"] for score in scores):
            text = "All players got the same return. If the game is cooperative, set evaluation.opponent to self."
            self._say_once("cooperative", text)
        if not (limits := model.signals.limits):
            return scores
        alone = score_episodes(model.policy, envs, seeds, self.deterministic, self.max_steps, keys)
        costs = [{key: own.stats[key] for key in limits} for own in alone]
        return [score._replace(stats=score.stats | cost) for score, cost in zip(scores, costs, strict=True)]

    def _open(self, model: Any, data: Any) -> VectorEnv:
        seed_globals(data.val_dataloader()[0], rank())  # an env may draw its layout when it is made
        size = self._size(data, world_size())
        return data.evaluation_envs.open(self.maker(data.env_maker), model.policy, size, data.open_envs())

    def _size(self, data: Any, ranks: int) -> int:
        return self.num_envs or envs_needed(self.episodes, data.num_envs, ranks)

    def _may_borrow(self, model: Any, data: Any, problem: Exception, is_last: bool) -> bool:
        """Return whether to evaluate on the training envs. That cuts their episodes, so it is done only at the end."""
        if not self.has_own_envs and can_be_lent(data.open_envs(), model.policy):
            how = "on the training envs and with no video" if self.video else "on the training envs"
            text = f"The run is evaluated only at its end, {how}, since no others can be made: {problem}"
            self._say_once("envs", f"{text}\nTo evaluate earlier, set evaluation.env to an env of the same spaces.")
            return is_last
        text = f"The run is not evaluated, since no env can be made beside the training envs: {problem}"
        self._say_once("envs", f"{text}\nTraining goes on. Set evaluation.episodes to 0 to stop trying.")
        return False

    def _warn_if_endless(self, data: Any) -> None:
        """Warn if no episode ends. This does not wait for the first evaluation, which may be hours away."""
        steps = data.collector.roller.vector_steps
        if steps >= MIN_STEPS and not (self._said or data.history.episodes or time_limit(data.open_envs())):
            self._say_once(
                "endless",
                f"No episode has ended in {steps:,} steps of each env, and no time limit was found. If the task should "
                "end, give it one. Evaluation cuts episodes at evaluation.max_steps, or else at "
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
    with isolate_rng():
        envs = evaluation.envs_for_trainer(model, data := model.trainer.datamodule)
        return evaluation.play(model, data, envs, first_seed, prefix)
