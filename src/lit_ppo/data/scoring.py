"""Playing whole episodes to score a policy, for evaluation during a run and for the `test` command."""

import math
from contextlib import closing
from typing import NamedTuple

from gymnasium.vector import VectorEnv

from lit_ppo.data.roller import Roller
from lit_ppo.distributed import fail_together, gather, rank, world_size
from lit_ppo.envs.make import EnvMaker
from lit_ppo.errors import TrainingError
from lit_ppo.lineup import team_returns
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.policy import Policy
from lit_ppo.seeding import Stream, generator, seed_globals
from lit_ppo.speed.acting import QuickActor

STRIDE = 16  # steps between looks at whether every episode has ended


class Score(NamedTuple):
    reward: float
    length: int
    cost: float
    teams: dict[str, float] | None  # each team's return. None if the episode was cut before its end


def score_episodes(
    policy: Policy, maker: EnvMaker, seeds: range, most_envs: int, deterministic: bool, max_steps: int
) -> list[Score]:
    """One episode from each seed, shared out over the ranks. Each is played to its end, or to `max_steps`, so short
    episodes are not favoured."""
    waves = world_size() * math.ceil(len(seeds) / (most_envs * world_size()))
    seed_globals(seeds.start, rank())
    scores: dict[int, Score] = {}
    # New envs each time, so that nothing carries over from one evaluation to the next.
    with fail_together(), closing(maker.vector(math.ceil(len(seeds) / waves))) as envs:
        for first in seeds[rank() * envs.num_envs :: world_size() * envs.num_envs]:
            wave = range(first, min(first + envs.num_envs, seeds.stop))
            scores.update(zip(wave, play_episodes(policy, envs, wave, deterministic, max_steps), strict=True))
    scores = {seed: score for own in gather(scores) for seed, score in own.items()}
    return [scores[seed] for seed in seeds]


def play_episodes(policy: Policy, envs: VectorEnv, seeds: range, deterministic: bool, max_steps: int) -> list[Score]:
    """On this rank alone, and side by side: there must be an env for each seed."""
    memory, wanted = policy.blank_memory(envs.num_envs), range(len(seeds))
    actor = QuickActor(policy, envs.num_envs, None if deterministic else generator(seeds.start, Stream.EVALUATION))
    roller = Roller(envs, actor, seed=seeds.start, memory=memory, device=policy.device, per_env=True)
    try:
        with evaluating(policy):
            while roller.vector_steps < max_steps and any(env not in roller.episodes.per_env for env in wanted):
                roller.roll(min(STRIDE, max_steps - roller.vector_steps))
    except TrainingError as error:
        raise TrainingError(f"In evaluation: {error}") from None
    return [_score(policy, roller, env) for env in wanted]


def _score(policy: Policy, roller: Roller, env: int) -> Score:
    if ended := roller.episodes.per_env.get(env):
        return Score(ended[0].reward, ended[0].length, ended[0].cost, team_returns(policy.spec, ended[0].info))
    reward, length, cost = roller.episodes.running[:, env].tolist()
    return Score(reward, int(length), cost, None)
