"""Scoring the policy on separate envs."""

import logging
import math
from contextlib import closing
from statistics import fmean
from typing import Any

from pytorch_lightning import Callback, Trainer

from lit_ppo.callbacks import data_of
from lit_ppo.data.roller import Roller
from lit_ppo.distributed import fail_together, gather, rank, world_size
from lit_ppo.envs.make import EnvMaker
from lit_ppo.errors import TrainingError, count, count_or_none
from lit_ppo.lineup import team_returns
from lit_ppo.metrics import team_means
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.policy import Policy
from lit_ppo.seeding import Stream, derive_seed, generator, seed_globals

log = logging.getLogger(__name__)

STRIDE = 16  # steps between looks at whether every episode has ended


class Evaluation(Callback):
    """Evaluation on separate envs, with the same seeds each time.

    Args:
        every_steps: Env steps between evaluations; there is always one at the end. By default a tenth of the run.
        episodes: Episodes in an evaluation. 0 turns it off.
        deterministic: Take the likeliest action rather than a sampled one.
        max_steps: Where an episode that does not end is cut.
    """

    def __init__(
        self, every_steps: int | None = None, episodes: int = 10, deterministic: bool = True, max_steps: int = 100_000
    ) -> None:
        self.every_steps = count_or_none("evaluation.every_steps", every_steps)
        self.episodes = count("evaluation.episodes", episodes, low=0, high=1_000_000)
        self.deterministic = deterministic
        self.max_steps = count("evaluation.max_steps", max_steps)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._steps_before = data_of(trainer).history.env_steps

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        data = data_of(trainer)
        every = self.every_steps or math.ceil(data.total_steps / 10)
        due = data.history.env_steps // every > self._steps_before // every or data.progress >= 1
        data.extra_metrics |= {name: None for name in ("eval/return", *data.extra_metrics) if name.startswith("eval/")}
        if due and self.episodes:
            # Lightning calls this before the module has looked for NaN, and a NaN action would hide the cause.
            pl_module.epoch_log.check_finite(pl_module, trainer.current_epoch + 1)
            returns, teams = self.returns(pl_module.policy, data.env_maker, data.num_envs, data.seed)
            data.extra_metrics |= {"eval/return": fmean(returns), **team_means("eval/return", teams)}

    def returns(self, policy: Policy, maker: EnvMaker, most_envs: int, seed: int) -> tuple[list[float], list[dict]]:
        """The return of each episode, shared out over the ranks; and for those that ended, each team's.

        Episode i always has the same seed and is played to its end, so short episodes are not favoured.
        """
        waves = world_size() * math.ceil(self.episodes / (most_envs * world_size()))
        first_seed = derive_seed(seed, Stream.EVALUATION)
        seed_globals(first_seed, rank())
        played: list[tuple[int, float, dict | None]] = []
        # New envs each time, so that nothing carries over from one evaluation to the next.
        with fail_together(), evaluating(policy), closing(maker.vector(math.ceil(self.episodes / waves))) as envs:
            for start in range(rank() * envs.num_envs, self.episodes, world_size() * envs.num_envs):
                memory, device = policy.blank_memory(envs.num_envs), policy.device
                roller = Roller(envs, policy.act, seed=first_seed + start, memory=memory, device=device, per_env=True)
                noise = policy.noise(envs.num_envs, generator(seed, Stream.EVALUATION, start))
                wanted = range(min(envs.num_envs, self.episodes - start))
                self._play(roller, wanted, None if self.deterministic else noise)
                for env in wanted:
                    ended = roller.episodes.per_env.get(env)
                    reward = ended[0].reward if ended else roller.episodes.unfinished_return(env)
                    played.append((start + env, reward, team_returns(policy.spec, ended[0].info) if ended else None))
        played = sorted(episode for episodes in gather(played) for episode in episodes)
        if (cut := sum(teams is None for *_, teams in played)) and rank() == 0:
            log.warning(
                f"{cut} of {self.episodes} evaluation episodes were cut at evaluation.max_steps = {self.max_steps}; "
                "their return so far counts."
            )
        return [reward for _, reward, _ in played], [teams for *_, teams in played if teams is not None]

    def _play(self, roller: Roller, wanted: range, noise: Any) -> None:
        try:
            while roller.vector_steps < self.max_steps and any(env not in roller.episodes.per_env for env in wanted):
                roller.roll(min(STRIDE, self.max_steps - roller.vector_steps), noise=noise)
        except TrainingError as error:
            raise TrainingError(f"In evaluation: {error}") from None
