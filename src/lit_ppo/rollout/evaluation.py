"""Playing whole episodes to score a policy: during a run, in `validate` and `predict`, and in the `test` command."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from gymnasium.vector import VectorEnv

from lit_ppo.envs.layers import time_limit
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.wrapper_state import freeze
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.actor import Actor
from lit_ppo.rollout.roller import Roller
from lit_ppo.support.distributed import fail_together, gather, rank, world_size
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.support.seeding import Stream, generator, seed_globals

CHECK_EVERY = 16  # steps between checks of whether every episode has ended
MIN_STEPS, MAX_STEPS = 1000, 100_000  # the range of `default_max_steps`
TIMES_LONGEST = 5  # a greedy policy may last longer than the sampled episodes of training


class Score(NamedTuple):
    stats: dict[str, float]  # the return, the length, and whatever else is logged under `episode/`
    ended: bool  # false if the episode was cut before its end


class CannotEvaluate(BadInput):
    """No env can be made for an evaluation. It is raised on every rank, and says why."""


def score_episodes(
    policy: Policy,
    maker: EnvMaker,
    seeds: range,
    max_envs: int,
    deterministic: bool,
    max_steps: int | None,
    in_use: VectorEnv | None = None,
) -> list[Score]:
    """Play one episode from each seed, split over the ranks. Each runs to its end, so short ones are not favoured.

    The envs are new each time, so that nothing carries over. `in_use` are the training envs, which must be left alone.
    """
    batches = world_size() * math.ceil(len(seeds) / (max_envs * world_size()))
    seed_globals(seeds.start, rank())
    scores: dict[int, Score] = {}
    envs = open_for_evaluation(as_trained(maker, policy), math.ceil(len(seeds) / batches), in_use)
    with fail_together(), closing(envs):
        for first in seeds[rank() * envs.num_envs :: world_size() * envs.num_envs]:
            batch = range(first, min(first + envs.num_envs, seeds.stop))
            played = play_episodes(policy, envs, batch, deterministic, max_steps, maker.info_keys)
            scores.update(zip(batch, played, strict=True))
    scores = {seed: score for own in gather(scores) for seed, score in own.items()}
    return [scores[seed] for seed in seeds]


def as_trained(maker: EnvMaker, policy: Policy) -> EnvMaker:
    """Return a maker of envs whose wrappers keep the state that the policy was trained with."""
    if not policy.wrapper_states:
        return maker
    return replace(maker, wrappers=(*maker.wrappers, partial(freeze, states=policy.wrapper_states)))


def default_max_steps(policy: Policy, envs: VectorEnv) -> int:
    """Return where to cut an episode that does not end: past the env's time limit, and far past those of training."""
    if policy.longest_episode is None:
        return MAX_STEPS
    return min(max(MIN_STEPS, TIMES_LONGEST * policy.longest_episode, time_limit(envs) or 0), MAX_STEPS)


def open_for_evaluation(maker: EnvMaker, wanted: int, in_use: VectorEnv | None) -> VectorEnv:
    """Make the same number of envs on every rank: those wanted or, as when licences are short, just one."""
    for size in dict.fromkeys((wanted, 1)):
        envs, problem, cause = None, None, None
        try:
            envs = maker.vector(size)
        except Exception as error:
            problem, cause = str(error) if isinstance(error, BadInput | TrainingError) else one_line(error), error
        if envs is not None and in_use is not None and _instances(envs) & _instances(in_use):
            envs, problem = None, "data.env returns the env that is being trained on."
        if not any(problems := gather(problem)):
            return cast(VectorEnv, envs)
        with fail_together():  # which also waits until every rank has given its envs back
            if envs is not None:
                envs.close()
    raise CannotEvaluate(next(filter(None, problems))) from cause


def _instances(envs: Any) -> set[int]:
    inner = [env.unwrapped for env in getattr(envs, "envs", [envs])]
    return {id(getattr(env, "parallel_env", env)) for env in inner}


def play_episodes(
    policy: Policy,
    envs: VectorEnv,
    seeds: range,
    deterministic: bool,
    max_steps: int | None,
    info_keys: dict | None = None,
) -> list[Score]:
    """Play the episodes in parallel, on this rank alone. There must be an env for each seed."""
    max_steps = max_steps or default_max_steps(policy, envs)
    actor = Actor(policy, None if deterministic else generator(seeds.start, Stream.EVALUATION))
    memory, wanted = policy.blank_memory(envs.num_envs), range(len(seeds))
    options: Any = {"device": policy.device, "per_env": True, "info_keys": info_keys}
    roller = Roller(envs, actor, seed=seeds.start, memory=memory, **options)
    try:
        with evaluating(policy):
            while roller.vector_steps < max_steps and any(env not in roller.episodes.per_env for env in wanted):
                roller.roll(min(CHECK_EVERY, max_steps - roller.vector_steps))
    except TrainingError as error:
        raise TrainingError(f"In evaluation: {error}") from error.__cause__
    return [_score(policy, roller, env) for env in wanted]


def _score(policy: Policy, roller: Roller, env: int) -> Score:
    if ended := roller.episodes.per_env.get(env):
        return Score(ended[0].stats | policy.spec.partial_returns(ended[0].info), True)
    return Score(roller.episodes.so_far(env, {}, 0).stats, False)
