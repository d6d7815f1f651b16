"""Scoring the policy on separate envs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from gymnasium.vector import VectorEnv
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.seed import isolate_rng

from lit_ppo.envs.infos import DEFAULT_INFO_KEYS
from lit_ppo.envs.inspection import time_limit
from lit_ppo.envs.make import MAX_ENVS, EnvMaker
from lit_ppo.envs.tasks import Task, check_not_replaced, read_tasks
from lit_ppo.networks.policy import Rules
from lit_ppo.rollout.episodes import mean_stats, sum_stats
from lit_ppo.rollout.evaluation import (
    CannotEvaluate,
    Score,
    Verdict,
    can_be_lent,
    envs_needed,
    most_envs,
    pool_tasks,
    score_episodes,
)
from lit_ppo.runs.building import env_check, make_referee
from lit_ppo.runs.idle_features import ENDLESS_STEPS
from lit_ppo.runs.internals import callbacks_of, data_of, model_of
from lit_ppo.support.distributed import rank, warn_once, world_size
from lit_ppo.support.errors import BadInput, choice, count, count_or_none
from lit_ppo.support.seeding import seed_globals
from lit_ppo.types import Row, with_suffix

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO

Opponent = Literal["random", "self"]

TRAINED_PER_PLAYED = 4  # steps, so that evaluation takes at most a fifth of a run
STEPS_PER_CALL = 10  # on a CPU, a call of the policy and the envs takes about as long as training on so many steps


class Played(NamedTuple):
    means: dict[str, float]  # to log
    scores: list[Score]  # for each seed, pooled over the tasks
    steps: int  # that it counts for in the `Budget`


@dataclass
class Budget:
    """Spaces the evaluations by the steps that they play. It reads no clock, so a resumed run decides alike."""

    played: int = 0  # in all evaluations so far
    last_played: int = 0
    last_at: int = 0  # the env steps of training at the last evaluation

    def allows(self, steps: int, total_steps: int) -> bool:
        """Return whether training has made up for the last evaluation, and the run has room for two more like it."""
        has_made_up = steps - self.last_at >= TRAINED_PER_PLAYED * self.last_played
        has_room = total_steps >= TRAINED_PER_PLAYED * (self.played + 2 * self.last_played)  # one is the final one
        return has_made_up and has_room

    def spend(self, played: int, steps: int) -> None:
        self.played += played
        self.last_played = played
        self.last_at = steps


class Evaluation(Callback):
    """Evaluation on separate envs, with the same seeds each time.

    Args:
        every_steps: The env steps between evaluations. There is always one at the end. By default there is one at each
            tenth of the run, as far as they take at most a fifth of it.
        episodes: The number of episodes in an evaluation. 0 turns evaluation off.
        deterministic: Take the likeliest action rather than a sampled one. By default it is true, except where only the
            sampled policy is right: under a cost limit, for zero-sum rivals with masks, and in a game that may hide
            information from a player.
        max_steps: Cut an episode after this many steps. The default is 10,000, or the env's time limit if that is
            longer, but at most 100,000.
        video: Record an episode at each evaluation, in the run's videos/ and in W&B. It needs the video extra.
        env: The env to evaluate on, if it is not `data.env`. It needs the same spaces.
        env_kwargs: Arguments that are merged into `data.env_kwargs`. If `env` is another env, they replace those.
        wrappers: The wrappers to use instead of `data.wrappers`.
        num_envs: The number of envs in each process. By default there is one for each episode, up to 64, or up to
            `data.num_envs` where envs may be scarce.
        opponent: Who controls the other players in a turn-based game. `random` picks random legal moves. `self` is
            the policy itself, which suits a cooperative game.
        team: The team whose return is the score, or `all` for the sum. Rivals have no best.ckpt until it is set.
        tasks: The variants of the env to evaluate on, in the form of `data.tasks`, which is the default. Each gets
            `episodes`, and the score is their weighted mean.
    """

    returns: Sequence[float] = ()  # of the last evaluation's episodes
    verdict: Verdict | None = None  # of the last evaluation, if its referee does not rank by the return
    has_borrowed = False  # whether the last evaluation was played in the training envs
    required_tenth = 0  # a tenth of the run at which the budget must not skip the evaluation
    _waits_until = 0  # in a run without a budget, periodic evaluations are skipped until this many env steps

    def __init__(
        self,
        every_steps: int | None = None,
        episodes: int = 10,
        deterministic: bool | None = None,
        max_steps: int | None = None,
        video: bool = False,
        env: str | Callable[..., Any] | None = None,
        env_kwargs: dict | None = None,
        wrappers: list[str | dict | Callable[..., Any]] | None = None,
        num_envs: int | None = None,
        opponent: Opponent = "random",
        team: str | None = None,
        tasks: dict | None = None,
    ) -> None:
        self.every_steps = count_or_none("evaluation.every_steps", every_steps)
        self.episodes = count("evaluation.episodes", episodes, low=0, high=1_000_000)
        self.deterministic = deterministic
        self.max_steps = count_or_none("evaluation.max_steps", max_steps)
        self.video = video
        self.env, self.env_kwargs, self.wrappers = env, env_kwargs, wrappers
        self.tasks = None if tasks is None else read_tasks("evaluation.tasks", tasks)
        self.num_envs = None if num_envs is None else count("evaluation.num_envs", num_envs, high=MAX_ENVS)
        self.has_own_envs = any(setting is not None for setting in (env, env_kwargs, wrappers, num_envs, tasks))
        self.opponent = choice("evaluation.opponent", opponent, get_args(Opponent))
        self.team = team
        self._champion: dict[str, Any] | None = None  # what the referee keeps of the best policy so far
        self._budget: Budget | None = Budget()  # None in a run that an earlier release began
        if video and not episodes:
            raise BadInput("evaluation.video records evaluations, but evaluation.episodes is 0.")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.current_epoch == 0:  # a new run, unless a checkpoint is loaded next
            self.load_state_dict({"budget": asdict(Budget())})
        if stage == "fit":
            self.check(model_of(trainer), data_of(trainer), trainer.world_size)

    def maker(self, training: EnvMaker) -> EnvMaker:
        """Return the maker of the training envs, changed where this evaluation differs."""
        change = Task(self.env, self.env_kwargs, self.wrappers)
        if self.tasks is None:
            check_not_replaced("evaluation", change, training.tasks, "Set evaluation.tasks, to {} for no tasks.")
        tasks = training.tasks if self.tasks is None else self.tasks
        maker = replace(training.but(change), tasks=tasks, is_for_scoring=True)
        if self.num_envs and "num_envs" in maker.kwargs:
            maker = replace(maker, kwargs=maker.kwargs | {"num_envs": self.num_envs})
        return maker

    def check(self, model: "PPO", data: "RolloutDataModule", ranks: int) -> None:
        """Make any envs that have settings of their own, so that bad ones are refused before training."""
        make_referee(model.policy, self.changed(Rules())).check()
        if not (self.episodes and self.has_own_envs and data.evaluation_envs.envs is None):
            return
        for name, maker in self.maker(data.env_maker).by_task().items():
            data.evaluation_envs.close()
            try:
                with isolate_rng():
                    envs = maker.vector(self._size(data, ranks), env_check(model.policy))
            except BadInput as error:
                settings = f"evaluation.tasks.{name}" if self.tasks else "the evaluation's own env settings"
                raise BadInput(f"With {settings}: {error}") from error
            data.evaluation_envs.keep(envs, data.open_envs(), name)

    def state_dict(self) -> dict[str, Any]:
        budget = self._budget and asdict(self._budget)
        state = {"budget": budget, "waits_until": self._waits_until, "champion": self._champion}
        return {name: value for name, value in state.items() if value}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict({})  # Lightning neither saves nor loads an empty state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._budget = Budget(**state_dict["budget"]) if "budget" in state_dict else None
        self._waits_until = state_dict.get("waits_until", 0)
        self._champion = state_dict.get("champion")

    def changed(self, rules: Rules) -> Rules:
        """Return the rules with the settings that differ from their defaults."""
        opponent = None if self.opponent == "random" else self.opponent
        return rules.but(deterministic=self.deterministic, max_steps=self.max_steps, opponent=opponent, team=self.team)

    def row(self, trainer: Trainer, model: "PPO", steps_before: int | None, is_monitored: bool) -> Row:
        """Evaluate if an evaluation is due in the epoch that began at `steps_before`. None forces one."""
        data = data_of(trainer)
        steps = data.history.env_steps
        is_last = steps_before is None or data.progress >= 1
        is_needed = is_monitored and "eval/return" not in trainer.callback_metrics
        if not (self.episodes and (is_last or is_needed or self._is_due(steps_before or 0, data))):
            self._warn_if_endless(data)
            return {}
        self.has_borrowed = False
        maker = self.maker(data.env_maker)
        first = maker.first_task
        try:
            envs = self._open(model, data, first)
        except CannotEvaluate as problem:
            envs = data.open_envs()
            self.has_borrowed = True
            if not self._may_borrow(model, data, problem, is_last):
                return {}
        first_seed = data.val_dataloader()[0]

        def envs_for(task: EnvMaker) -> VectorEnv:
            return envs if task.task_name == first.task_name else self._open(model, data, task)

        means, scores, played = self.play(model, data, envs_for, model.policy.rules, first_seed, "eval")
        self.returns = [score.stats["return"] for score in scores]
        self.verdict = None
        if len(maker.tasks) <= 1:  # several tasks are ranked by their return
            seeds = range(first_seed, first_seed + self.episodes)
            self.verdict = make_referee(model.policy).challenge(self._champion, scores, envs, seeds)
        if self.verdict is not None:
            self._champion = self.verdict.champion
            means |= {f"eval/{name}": value for name, value in self.verdict.metrics.items()}
        if self.has_borrowed:  # in case the Trainer goes on
            data.rank_state.restart_episodes()
        if self._budget is not None:
            matches = 1 if self.verdict is None else 2  # a verdict takes as many episodes again
            self._budget.spend(matches * played, steps)
        elif not self.max_steps:  # train for as many steps as the endless episodes took
            cut_steps = int(sum(score.stats["length"] for score in scores if not score.ended))
            self._waits_until = cut_steps and steps + cut_steps
        return {**means}

    def play(
        self,
        model: "PPO",
        data: "RolloutDataModule",
        envs_for: Callable[[EnvMaker], VectorEnv],
        rules: Rules,
        first_seed: int,
        prefix: str,
    ) -> Played:
        """Play each task, in the envs that `envs_for` gives for its maker."""
        maker = self.maker(data.env_maker)
        seeds = range(first_seed, first_seed + self.episodes)
        by_task = {}
        steps = 0
        for name, of_task in maker.by_task().items():
            envs = envs_for(of_task)
            by_task[name] = self._play_task(model, data, envs, rules, seeds)
            steps += _steps_played(by_task[name], envs, data.num_envs)
        scores = pool_tasks(by_task, maker.tasks)
        means = mean_stats(sum_stats(score.stats for score in scores))
        if cut := fmean(not score.ended for score in chain(*by_task.values())):
            means["cut"] = cut
        unlogged = {"length", *DEFAULT_INFO_KEYS} - model.signals.limits.keys()
        left_out = {with_suffix(key, name) for key in unlogged for name in ("", *by_task)}
        return Played({f"{prefix}/{key}": mean for key, mean in means.items() if key not in left_out}, scores, steps)

    def _play_task(
        self, model: "PPO", data: "RolloutDataModule", envs: VectorEnv, rules: Rules, seeds: range
    ) -> list[Score]:
        referee = make_referee(model.policy, rules)
        scores = score_episodes(referee, envs, seeds, data.env_maker.info_keys)
        if cut := [int(score.stats["length"]) for score in scores if not score.ended]:
            if not rules.max_steps:
                _check_horizon(max(cut), data)
            warn_once(
                f"{len(cut)} of {self.episodes} evaluation episodes were cut at {max(cut):,} steps; their return so "
                "far counts. evaluation.max_steps sets where they are cut.",
                topic="evaluation cut",
            )
        if advice := referee.advice(scores):
            warn_once(advice, topic="evaluation referee")
        if model.signals.limits and (for_limits := referee.as_in_training()) is not referee:
            others = score_episodes(for_limits, envs, seeds, data.env_maker.info_keys)
            for score, other in zip(scores, others, strict=True):
                score.stats.update({key: other.stats[key] for key in model.signals.limits})
        return scores

    def envs_for_trainer(self, model: "PPO", data: "RolloutDataModule", maker: EnvMaker) -> VectorEnv:
        """Return the envs for `validate`, `test` or `predict`. Outside a fit, the training envs may be reused."""
        if model.trainer.state.fn == "fit":
            return self._open(model, data, maker)
        if not self.has_own_envs and can_be_lent(data.open_envs(), model.policy):
            return data.open_envs()
        data.close_envs()  # some envs can exist only once
        return data.evaluation_envs.open(maker, model.policy, self._size(data, world_size()))

    def _is_due(self, steps_before: int, data: "RolloutDataModule") -> bool:
        steps = data.history.env_steps
        every = self.every_steps or math.ceil(data.total_steps / 10)
        if steps // every == steps_before // every:
            return False
        if self.every_steps or self.max_steps:
            return True
        if self._budget is None:
            return steps >= self._waits_until
        return steps_before < self.required_tenth * every <= steps or self._budget.allows(steps, data.total_steps)

    def _open(self, model: "PPO", data: "RolloutDataModule", maker: EnvMaker) -> VectorEnv:
        seed_globals(data.val_dataloader()[0], rank())  # an env may draw its layout when it is made
        size = self._size(data, world_size())
        return data.evaluation_envs.open(maker, model.policy, size, data.open_envs())

    def _size(self, data: "RolloutDataModule", ranks: int) -> int:
        # Envs of its own may be of any size, and are made before a checkpoint says which release began the run.
        may_be_more = self._budget is not None and not self.has_own_envs
        most = most_envs(data.env_maker, data.num_envs) if may_be_more else data.num_envs
        return self.num_envs or envs_needed(self.episodes, most, ranks)

    def _may_borrow(self, model: "PPO", data: "RolloutDataModule", problem: Exception, is_last: bool) -> bool:
        """Return whether to evaluate on the training envs. That cuts their episodes, so it is done only at the end."""
        if not self.has_own_envs and can_be_lent(data.open_envs(), model.policy):
            how = "on the training envs and with no video" if self.video else "on the training envs"
            text = f"The run is evaluated only at its end, {how}, since no others can be made: {problem}"
            warn_once(
                f"{text}\nTo evaluate earlier, set evaluation.env to an env of the same spaces.",
                topic="evaluation envs",
            )
            return is_last
        text = f"The run is not evaluated, since no env can be made beside the training envs: {problem}"
        warn_once(f"{text}\nTraining goes on. Set evaluation.episodes to 0 to stop trying.", topic="evaluation envs")
        return False

    def _warn_if_endless(self, data: "RolloutDataModule") -> None:
        """Warn if no episode ends. This does not wait for the first evaluation, which may be hours away."""
        steps = data.collector.roller.vector_steps
        if steps >= ENDLESS_STEPS and not (self.returns or data.history.episodes or time_limit(data.open_envs())):
            warn_once(
                f"No episode has ended in {steps:,} steps of each env, and no time limit was found. If the task should "
                f"end, give it one. Evaluation cuts episodes at {data.collector.policy.rules.horizon(None):,} steps.",
                topic="evaluation endless",
            )


def evaluation_of(trainer: Trainer) -> Evaluation | None:
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Evaluation)), None)


def play_for_trainer(model: "PPO", first_seed: int, prefix: str) -> Played:
    """Play for `validate`, `test` or `predict`, by the policy's rules and those of the Trainer's `Evaluation`."""
    given = evaluation_of(model.trainer)
    evaluation = given if given and given.episodes else Evaluation()
    data = data_of(model.trainer)
    with isolate_rng():
        envs_for = partial(evaluation.envs_for_trainer, model, data)
        rules = given.changed(model.policy.rules) if given else model.policy.rules
        return evaluation.play(model, data, envs_for, rules, first_seed, prefix)


def update_rules(trainer: Trainer, model: "PPO", data: "RolloutDataModule") -> None:
    """Set how the policy that is being trained acts and is scored, from the settings and from what its envs show."""
    policy = model.policy
    make_referee(policy).study(data.open_envs(), data.history.agent_returns)
    must_sample = policy.env_notes.must_sample or bool(model.signals.limits)  # a greedy policy would break a limit
    if (evaluation := evaluation_of(trainer)) is not None:
        defaults = Rules(deterministic=not must_sample, default_horizon=policy.rules.default_horizon)
        policy.follow(evaluation.changed(defaults))
    elif must_sample:  # otherwise it keeps the rules that it was saved with
        policy.follow(policy.rules.but(deterministic=False))


def _steps_played(scores: list[Score], envs: VectorEnv, training_envs: int) -> int:
    """Return the episodes' steps, or more if the calls of the policy and the envs cost more than the steps in them."""
    lengths = [int(score.stats["length"]) for score in scores]
    calls = sum(max(lengths[first : first + envs.num_envs]) for first in range(0, len(lengths), envs.num_envs))
    is_on_cpu = str(getattr(envs.unwrapped, "device", None) or "cpu") == "cpu"
    # On a GPU, a few envs take as long to step as all of training's.
    steps_per_call = min(training_envs, STEPS_PER_CALL) if is_on_cpu else training_envs
    return max(sum(lengths), calls * steps_per_call)


def _check_horizon(horizon: int, data: "RolloutDataModule") -> None:
    """Refuse a default horizon that sees the end of no episode, though they do end."""
    if (shortest := min((episode["length"] for episode in data.history.episodes), default=0)) > horizon:
        raise BadInput(
            f"The episodes last {shortest:,} steps or more, so the default limit of {horizon:,} would cut them all. "
            "Set evaluation.max_steps to the steps that a score should cover."
        )
