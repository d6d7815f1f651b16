"""The envs that evaluations play in. They are made once and kept, since a simulator can take minutes to make."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gymnasium.vector import VectorEnv

from lit_ppo.envs.inspection import abilities_of, users_own
from lit_ppo.envs.make import EnvMaker
from lit_ppo.envs.wrapper_state import freeze
from lit_ppo.networks.policy import Policy
from lit_ppo.support.distributed import fail_together, gather
from lit_ppo.support.errors import BadInput, TrainingError, one_line


class CannotEvaluate(BadInput):
    """No env can be made for an evaluation. It is raised on every rank, and says why."""


class EvaluationEnvs:
    def __init__(self) -> None:
        self.envs: VectorEnv | None = None
        self.problem: str | None = None  # why no env could be made; once set, there is no further try

    def open(self, maker: EnvMaker, policy: Policy, wanted: int, in_use: VectorEnv | None = None) -> VectorEnv:
        """Return `wanted` envs, or one if that fails, as when licences run short. Every rank gets the same number.

        `in_use` are the training envs, which must be left alone.
        """
        if self.problem is not None:
            raise CannotEvaluate(self.problem)
        if self.envs is None and in_use is not None and not abilities_of(in_use).can_be_made_again:
            raise CannotEvaluate("This simulator can be made only once in a process.")
        if policy.env_notes.wrapper_states:  # the wrappers' state has changed since these envs were made
            self.close()
        for size in () if self.envs is not None else dict.fromkeys((wanted, 1)):
            problem, cause = self._try(partial(as_trained(maker, policy).vector, size), in_use)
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

    def keep(self, envs: VectorEnv, in_use: VectorEnv | None) -> None:
        """Keep envs that were just made, unless they are the same objects as the training envs."""
        if in_use is None or not _instances(envs) & _instances(in_use):
            self.envs = envs

    def close(self) -> None:
        envs, self.envs, self.problem = self.envs, None, None
        if envs is not None:
            envs.close()

    def _try(self, make: Callable[[], VectorEnv], in_use: VectorEnv | None) -> tuple[str | None, Exception | None]:
        try:
            envs = make()
        except Exception as error:
            return str(error) if isinstance(error, BadInput | TrainingError) else one_line(error), error
        self.keep(envs, in_use)
        return None if self.envs is envs else "data.env returns the env that is being trained on.", None


def can_be_lent(envs: VectorEnv, policy: Policy) -> bool:
    """Return whether evaluation may use the training envs: they have no exact resume or wrapper state to lose."""
    return not (abilities_of(envs).has_separate_envs or policy.env_notes.wrapper_states)


def envs_needed(episodes: int, most: int, ranks: int) -> int:
    """Return the fewest envs for each rank that play the episodes in as few rounds as `most` envs would."""
    return math.ceil(episodes / (ranks * math.ceil(episodes / (most * ranks))))


def as_trained(maker: EnvMaker, policy: Policy) -> EnvMaker:
    """Return a maker of envs whose wrappers keep the state that the policy was trained with."""
    if not policy.env_notes.wrapper_states:
        return maker
    return replace(maker, wrappers=(*maker.wrappers, partial(freeze, states=policy.env_notes.wrapper_states)))


def _instances(envs: VectorEnv) -> set[int]:
    return {id(users_own(env.unwrapped)) for env in getattr(envs, "envs", [envs])}
