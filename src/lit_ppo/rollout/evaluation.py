"""Playing whole episodes to score a policy: during a run, in `validate` and `predict`, and in the `test` command."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean, stdev
from typing import Any, NamedTuple

from gymnasium.vector import VectorEnv
from torch import Tensor

from lit_ppo.envs.infos import SUCCESS
from lit_ppo.envs.inspection import abilities_of, separate_envs, time_limit, users_own
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.tasks import Tasks
from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.envs.wrapper_state import freeze
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.policy import Policy, Rules
from lit_ppo.rollout.episodes import Episode
from lit_ppo.rollout.roller import Actor, Roller
from lit_ppo.rollout.tensor_roller import TensorRoller
from lit_ppo.support.distributed import fail_together, gather, rank, world_size
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.support.seeding import Stream, generator, seed_globals
from lit_ppo.types import Segment, Step, Tensors, with_suffix

CHECK_EVERY = (4, 8, 16, 32)  # steps between checks of whether every episode has ended, as the episodes grow longer
SIDE_BY_SIDE = 64  # episodes that may be played at once, if training has fewer envs
FEW_ENVS = 8  # a run that trains on fewer, which is below the default, may have no room for more
STANDARD_ERRORS = 2.0


class Score(NamedTuple):
    stats: dict[str, float]  # the return, the length, and whatever else is logged under `episode/`
    ended: bool  # false if the episode was cut before its end
    ended_at: int = 0  # the vector steps from the reset to its end, or to the cut


Record = Callable[[range, list[Score], list[Segment]], None]  # gets the episodes' seeds, scores and steps


class Player(Actor):
    """The policy during an evaluation. It also decides which statistics an episode reports."""

    def __init__(self, policy: Policy, seeds: range, rules: Rules) -> None:
        super().__init__(policy, None if rules.deterministic else generator(seeds.start, Stream.EVALUATION))

    def stats(self, episode: Episode, cut_at: Step | None) -> dict[str, float]:
        """Return an episode's numbers. If it has not ended, `cut_at` is the step that the envs have reached."""
        return episode.stats | (self.policy.spec.partial_returns(episode.info) if cut_at is None else {})


class Verdict(NamedTuple):
    """The result of comparing a policy directly with the best before it."""

    is_best: bool
    champion: dict[str, Any] | None  # what to save of the best so far, for the next comparison
    metrics: dict[str, float]


@dataclass(frozen=True)
class Referee:
    """Decides how a policy's episodes are played and ranked. This one has it play alone, and goes by its return.

    Attributes:
        opponent: A policy to take the place of `rules.opponent`.
    """

    policy: Policy
    rules: Rules
    opponent: Policy | None = None

    @property
    def takes_opponent(self) -> bool:
        return False

    def check(self) -> None:
        """Refuse rules that mean nothing for this policy."""
        if self.rules.team is not None and not self.policy.spec.teams:
            raise BadInput("evaluation.team needs an env with several agents.")
        if self.rules.opponent != "random" and not self.policy.spec.is_turn_based:
            raise BadInput("evaluation.opponent does nothing unless data.env is a turn-based game. Set it to random.")

    def player(self, seeds: range) -> Player:
        return Player(self.policy, seeds, self.rules)

    def describe(self) -> str:
        """Return the words that follow "10 episodes of an env"."""
        return ""

    def study(self, envs: VectorEnv, agent_returns: Collection[list[float]]) -> None:
        """Tell the policy what the training envs and their recent episodes imply for its rules."""

    def probe(self, envs: VectorEnv) -> None:
        """Play a few episodes and `study` them, if they might show anything. It is for a policy that is untrained."""

    def advice(self, scores: list[Score]) -> str:
        """Return a warning, if the scores suggest other rules."""
        return ""

    def as_in_training(self) -> "Referee":
        """Return the referee under which a limited total means what it does in training."""
        return self

    def challenge(
        self, champion: dict[str, Any] | None, scores: list[Score], envs: VectorEnv, seeds: range
    ) -> Verdict | None:
        """Compare the policy, which has just had these scores, with the best so far. None leaves it to the return."""
        return None


def score_episodes(
    referee: Referee,
    envs: VectorEnv,
    seeds: range,
    info_keys: Mapping[str, str] | None = None,
    record: Record | None = None,
) -> list[Score]:
    """Play one episode from each seed, split over the ranks. Each runs to its end, so short ones are not favoured."""
    seed_globals(seeds.start, rank())
    scores: dict[int, Score] = {}
    with fail_together():
        for first in seeds[rank() * envs.num_envs :: world_size() * envs.num_envs]:
            batch = range(first, min(first + envs.num_envs, seeds.stop))
            scores.update(zip(batch, play_episodes(referee, envs, batch, info_keys, record), strict=True))
    scores = {seed: score for of_rank in gather(scores) for seed, score in of_rank.items()}
    return [scores[seed] for seed in seeds]


def pool_tasks(scores: Mapping[str, list[Score]], tasks: Tasks) -> list[Score]:
    """Return a score for each seed: the tasks' weighted mean, with each task's own numbers under its name."""
    if not tasks:
        return scores[""]
    # An episode that reports no success has failed.
    failed = {SUCCESS: 0.0} if any(SUCCESS in score.stats for score in chain(*scores.values())) else {}
    pooled = []
    for of_seed in zip(*scores.values(), strict=True):
        stats = {name: failed | score.stats for name, score in zip(scores, of_seed, strict=True)}
        pooled.append(Score(stats=_pooled_stats(stats, tasks), ended=all(score.ended for score in of_seed)))
    return pooled


def _pooled_stats(stats: Mapping[str, dict[str, float]], tasks: Tasks) -> dict[str, float]:
    means = {}
    for key in dict.fromkeys(chain(*stats.values())):
        names = [name for name in stats if key in stats[name]]
        means[key] = fmean([stats[name][key] for name in names], [tasks[name].weight for name in names])
    return means | {with_suffix(key, name): value for name in stats for key, value in stats[name].items()}


def play_episodes(
    referee: Referee,
    envs: VectorEnv,
    seeds: range,
    info_keys: Mapping[str, str] | None = None,
    record: Record | None = None,
) -> list[Score]:
    """Play the episodes in parallel, on this rank alone. There must be an env for each seed."""
    policy = referee.policy
    player = referee.player(seeds)
    limit = time_limit(envs)
    max_steps = referee.rules.horizon(limit)
    roller = _roller(envs, player, len(seeds), info_keys)
    scores: dict[int, Score] = {}
    segments = []
    try:
        with evaluating(policy):
            roller.reset(seeds.start)
            # Count each env's steps separately: a simulator that cannot be reset first finishes its current episodes.
            while playing := [env for env in range(len(seeds)) if env not in scores]:
                lengths = roller.episodes.running[1]
                segment = roller.roll(_steps_to_next_check(int(lengths[playing].max()), limit, max_steps))
                if record is not None:
                    segments.append(segment)
                done = (env for env in playing if env in roller.episodes.per_env or lengths[env] >= max_steps)
                scores |= {env: _score(player, roller, env, segment.final_step) for env in done}
    except TrainingError as error:
        raise TrainingError(f"In evaluation: {error}") from error.__cause__
    played = [scores[env] for env in sorted(scores)]
    if record is not None:
        record(seeds, played, segments)
    return played


class FirstEpisodes:
    """Calls the player, and has each env wait once its first episode has ended, if it can.

    Args:
        episodes: The number of envs that play. The others wait from the start.
    """

    def __init__(self, player: Player, envs: VectorEnv, episodes: int) -> None:
        self._player = player
        self._separate = separate_envs(envs)
        self._waits = [env >= episodes for env in range(envs.num_envs)]
        self._has_begun = False

    def __call__(self, step: Step, memory: Tensor | None) -> tuple[Tensors, Tensor | None, None]:
        if self._separate and True in (starts := step.first.tolist()):
            if self._has_begun:
                self._waits = [waits or is_next for waits, is_next in zip(self._waits, starts, strict=True)]
            self._has_begun = True
            self._separate.call_each("sit_out", [(waits,) for waits in self._waits])
        action, memory, _ = self._player(step, memory)
        return action, memory, None  # the extras are only for training


def _roller(envs: VectorEnv, player: Player, episodes: int, info_keys: Mapping[str, str] | None) -> Roller:
    policy = player.policy
    memory = policy.blank_memory(envs.num_envs)
    if isinstance(envs, TensorVectorEnv) and type(player) is Player:  # another player may act in its own way
        actor = Actor(policy, player.generator)
        return TensorRoller(envs, actor, memory=memory, device=policy.device, per_env=True, info_keys=info_keys)
    act = FirstEpisodes(player, envs, episodes)
    return Roller(envs, act, memory=memory, device=policy.device, per_env=True, info_keys=info_keys)


def _steps_to_next_check(length: int, limit: int | None, max_steps: int) -> int:
    """Check often while the episodes are short, and at the env's time limit, so that few steps follow the last end."""
    steps = max((steps for steps in CHECK_EVERY if 4 * steps <= length), default=CHECK_EVERY[0])
    end = min(limit, max_steps) if limit and length < limit else max_steps
    return min(steps, end - length)


def is_clearly_negative(differences: Sequence[float]) -> bool:
    """Return whether their mean is further below 0 than the luck of so few episodes would explain."""
    error = stdev(differences) / math.sqrt(len(differences)) if len(differences) > 1 else 0.0
    return fmean(differences) < -STANDARD_ERRORS * error


def _score(player: Player, roller: Roller, env: int, step: Step) -> Score:
    if ended := roller.episodes.per_env.get(env):
        return Score(player.stats(ended[0], None), True, ended[0].ended_at)
    return Score(player.stats(roller.episodes.so_far(env, {}, 0), step), False, roller.vector_steps)


class CannotEvaluate(BadInput):
    """No env can be made for an evaluation. It is raised on every rank, and says why."""


class EvaluationEnvs:
    """The envs that evaluations play in. They are made once and kept, since a simulator can take minutes to make.

    Only one task's envs are open at a time, or many tasks would multiply the processes and the licences.
    """

    envs: VectorEnv | None = None
    task_name = ""  # that they are of
    problem: str | None = None  # why no env could be made; once set, there is no further try

    def open(self, maker: EnvMaker, policy: Policy, wanted: int, in_use: VectorEnv | None = None) -> VectorEnv:
        """Return `wanted` envs, or one if that fails, as when licences run short. Every rank gets the same number.

        `in_use` are the training envs, which must be left alone.
        """
        if self.problem is not None:
            raise CannotEvaluate(self.problem)
        if self.envs is None and in_use is not None and not abilities_of(in_use).can_be_made_again:
            raise CannotEvaluate("This simulator can be made only once in a process.")
        is_stale = bool(policy.env_notes.wrapper_states)  # the wrappers' state has changed since these envs were made
        if is_stale or maker.task_name != self.task_name:
            self.close()
        for size in () if self.envs is not None else dict.fromkeys((wanted, 1)):
            problem, cause = self._try(as_trained(maker, policy), size, in_use)
            if not any(problems := gather(problem)):
                break
            with fail_together():  # this also waits until every rank has closed its envs
                self.close()
            # Try again with one env only if the envs are separate instances, rather than one batched simulator.
            if size == 1 or (in_use is not None and not abilities_of(in_use).has_separate_envs):
                self.problem = next(filter(None, problems))
                raise CannotEvaluate(self.problem) from cause
        assert self.envs is not None
        return self.envs

    def keep(self, envs: VectorEnv, in_use: VectorEnv | None, task_name: str) -> None:
        """Keep envs that were just made, unless they are the same objects as the training envs."""
        if in_use is None or not _instances(envs) & _instances(in_use):
            self.envs = envs
            self.task_name = task_name

    def close(self) -> None:
        envs, self.envs, self.problem = self.envs, None, None
        if envs is not None:
            envs.close()

    def _try(self, maker: EnvMaker, size: int, in_use: VectorEnv | None) -> tuple[str | None, Exception | None]:
        try:
            envs = maker.vector(size)
        except Exception as error:
            return str(error) if isinstance(error, BadInput | TrainingError) else one_line(error), error
        self.keep(envs, in_use, maker.task_name)
        return None if self.envs is envs else "data.env returns the env that is being trained on.", None


def can_be_lent(envs: VectorEnv, policy: Policy) -> bool:
    """Return whether evaluation may use the training envs: they have no exact resume or wrapper state to lose."""
    return not (abilities_of(envs).has_separate_envs or policy.env_notes.wrapper_states)


def most_envs(maker: EnvMaker, training_envs: int) -> int:
    """Return how many envs may play at once. One call of the policy serves them all, so more are faster."""
    has_a_process_each = maker.vectorization == "async" and maker.num_workers is None
    return training_envs if has_a_process_each or training_envs < FEW_ENVS else max(training_envs, SIDE_BY_SIDE)


def envs_needed(episodes: int, most: int, ranks: int) -> int:
    """Return the fewest envs for each rank that play the episodes in as few rounds as `most` envs would."""
    return math.ceil(episodes / (ranks * math.ceil(episodes / (most * ranks))))


def as_trained(maker: EnvMaker, policy: Policy) -> EnvMaker:
    """Return a maker of one task's envs, whose wrappers keep the state that the policy was trained with."""
    states = policy.env_notes.wrapper_states
    maker = maker.first_task
    return replace(maker, wrappers=(*maker.wrappers, partial(freeze, states=states))) if states else maker


def _instances(envs: VectorEnv) -> set[int]:
    return {id(users_own(env.unwrapped)) for env in getattr(envs, "envs", [envs])}
