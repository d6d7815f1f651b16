"""The data side's settings, and its place in Lightning's life cycle."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from gymnasium.vector import VectorEnv
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities import rank_zero_only

from lit_ppo.batch import Batch
from lit_ppo.data import sizes
from lit_ppo.data.collector import Collector
from lit_ppo.data.dataset import RolloutDataset
from lit_ppo.data.history import History
from lit_ppo.data.imitation import Imitation, ReplayConfig, imitators
from lit_ppo.data.minibatches import count_minibatches
from lit_ppo.data.targets import Targets
from lit_ppo.data.whole_episodes import EpisodeQueue
from lit_ppo.distributed import gather, gather_on_first
from lit_ppo.envs.make import MAX_ENVS, EnvMaker, Vectorization
from lit_ppo.envs.workers import MAX_WORKERS
from lit_ppo.errors import TrainingError, choice, count, count_or_none, number, section
from lit_ppo.lineup import Lineup, MultiAgentConfig, line_up, team_specs
from lit_ppo.metrics import Row
from lit_ppo.networks.policy import Policy, spaces_of, teams_of
from lit_ppo.plain import plain
from lit_ppo.spaces import Layout, Spec
from lit_ppo.speed.overhead import undo_changes

log = logging.getLogger(__name__)

CHUNK_LENGTH = 16  # for a network with memory, when `chunk_length` is auto
PATIENCE = 100_000  # the most env steps that a replay goes without a new episode before a warning
COST_PATIENCE = 10_000  # and that a cost limit goes without a first cost


class RolloutDataModule(LightningDataModule):
    """The envs, and how their rollouts become minibatches.

    Args:
        env: A Gymnasium id (also `module:Id`), or the dotted path of a class or function that returns a Gymnasium
            `Env` or `VectorEnv`, or a PettingZoo `ParallelEnv`. In Python, also the class or function itself.
        env_kwargs: Passed to it.
        wrappers: Applied in order. Each is a dotted path, or `{class_path: ..., init_args: {...}}`.
        num_envs: Envs in each process.
        vectorization: `sync` steps the envs in turn, `async` in worker processes, and `native` uses the env's own
            vector form.
        total_steps: Env steps over all processes. It drives every schedule, and the run ends with the epoch that
            reaches it.
        rollout_steps: Steps of each env in an epoch.
        passes: Passes over each rollout: the PPO paper's epochs.
        num_minibatches: Minibatches in a pass.
        minibatch_size: The most steps in one process's minibatch. If set, it decides their number.
        chunk_length: Consecutive steps that stay together in a minibatch. 1 shuffles steps, and `rollout_steps` keeps
            whole sequences. `auto` is 1 without memory, and else 16.
        whole_episodes: Train only on finished episodes, and carry what does not fit to the next epoch.
        gamma: The discount.
        gae_lambda: GAE's trade between bias (0) and variance (1).
        normalize_rewards: Train on rewards divided by the deviation of the discounted return. Logged returns stay raw.
        sign_rewards: Train on the sign of each reward. Logged returns stay raw.
        normalize_advantages: Standardise each rollout's advantages.
        value_batch_size: The most steps valued at once. `auto` follows the observation's size.
        replay: The replay of past episodes, which turns self-imitation on. In Python, also a dict.
        multi_agent: How the agents of a PettingZoo env are trained. In Python, also a dict.
        critic_keys: Entries of a Dict observation that only the critic sees.
    """

    spec: Spec | Lineup
    _clock: tuple[float, int]  # the time and the env steps at the last row

    def __init__(
        self,
        env: str | Callable[..., Any] = "CartPole-v1",
        env_kwargs: dict = {},  # noqa: B006 (copied below; `--print_config` should show {})
        wrappers: list[str | dict | Callable[..., Any]] = [],  # noqa: B006
        num_envs: int = 8,
        vectorization: Vectorization = "sync",
        total_steps: int = 100_000,
        rollout_steps: int = 128,
        passes: int = 10,
        num_minibatches: int = 4,
        minibatch_size: int | None = None,
        chunk_length: int | Literal["auto"] | None = "auto",
        whole_episodes: bool = False,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        normalize_rewards: bool = False,
        sign_rewards: bool = False,
        normalize_advantages: bool = True,
        value_batch_size: int | Literal["auto"] | None = "auto",
        replay: ReplayConfig | None = None,
        multi_agent: MultiAgentConfig = MultiAgentConfig(),  # noqa: B008 (never changed)
        critic_keys: list[str] = [],  # noqa: B006
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["env", "env_kwargs", "wrappers"])  # Lightning would deep-copy them
        self.hparams.update(plain({"env": env, "env_kwargs": env_kwargs, "wrappers": wrappers}))
        vectorization = choice("data.vectorization", vectorization, get_args(Vectorization))
        wrappers = wrappers if isinstance(wrappers, list | tuple) else [wrappers] if wrappers else []
        self.multi_agent = section("data.multi_agent", MultiAgentConfig, multi_agent or {})
        self.critic_keys = sorted([critic_keys] if isinstance(critic_keys, str) else critic_keys or ())
        with_state = self.multi_agent.method != "ippo"
        self.env_maker = EnvMaker(env, dict(env_kwargs or {}), tuple(wrappers), vectorization, with_state)
        self.num_envs = count("data.num_envs", num_envs, high=MAX_WORKERS if vectorization == "async" else MAX_ENVS)
        self.total_steps = count("data.total_steps", total_steps)
        self.rollout_steps = count("data.rollout_steps", rollout_steps)
        self.passes = count("data.passes", passes, high=1_000_000)
        self.num_minibatches = count("data.num_minibatches", num_minibatches)
        self.minibatch_size = count_or_none("data.minibatch_size", minibatch_size)
        self.chunk_length = _count_or_auto("data.chunk_length", chunk_length)
        self.whole_episodes = whole_episodes
        self.gamma = number("data.gamma", gamma, 0, 1)
        self.gae_lambda = number("data.gae_lambda", gae_lambda, 0, 1)
        self.normalize_rewards = normalize_rewards
        self.sign_rewards = sign_rewards
        self.normalize_advantages = normalize_advantages
        self.value_batch_size = _count_or_auto("data.value_batch_size", value_batch_size)
        self.replay = section("data.replay", ReplayConfig, replay)

        self.seed = 0
        self.history = History()
        self.extra_metrics: Row = {}  # callbacks add to the epoch's row here
        self.saves_replay = True
        self._warned_of_no_cost = False
        self._envs: VectorEnv | None = None
        self._collector: Collector | None = None
        self._saved_ranks: list[Any] | None = None  # the collectors' state while none is running

    @property
    def progress(self) -> float:
        return self.history.env_steps / self.total_steps

    @property
    def cost_limit(self) -> float | None:
        """The module's."""
        lagrangian = self._dataset.module.lagrangian
        return None if lagrangian is None else lagrangian.config.cost_limit

    def open_envs(self) -> VectorEnv:
        """Make the envs unless they exist. Bad env settings are refused here."""
        if self._envs is None:
            with torch.random.fork_rng(devices=[]):  # or an env that calls `manual_seed` would make all seeds one
                self._envs = self.env_maker.vector(self.num_envs, self._take_spaces)
        return self._envs

    def plan_minibatches(self, policy: Policy, ranks: int) -> tuple[dict[str, int], int]:
        """Each team's number in a pass, and the chunk length. Sizes that do not suit the policy are refused here."""
        sizes.check_rollout_fits(self._step_bytes(policy), self.num_envs, self.rollout_steps)
        if self.replay is not None:
            step_bytes = sum(map(sizes.bytes_per_replayed_step, imitators(policy).values()))
            sizes.check_replay_fits("data.replay.capacity", self.replay.capacity, step_bytes, ranks)
        length = min(self.chunk_length or (CHUNK_LENGTH if policy.memory_shape else 1), self.rollout_steps)
        steps, envs = (
            (self.rollout_steps * self.num_envs, 1) if self.whole_episodes else (self.rollout_steps, self.num_envs)
        )
        counts = {
            team: count_minibatches(steps, envs * agents, length, self.num_minibatches, self.minibatch_size)
            for team, (_, agents) in team_specs(self.spec).items()
        }
        return counts, length

    def targets_by_team(self, policy: Policy) -> dict[str, Targets]:
        return {team: self._targets(own) for team, own in teams_of(policy).items()}

    def close_envs(self) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs = self._collector = None

    def setup(self, stage: str) -> None:
        self.open_envs()
        if self.trainer is None or self.trainer.current_epoch == 0:  # a new run, unless a checkpoint is loaded next
            self.seed = gather(torch.initial_seed())[0]  # what `seed_everything` set
            self.history, self._saved_ranks = History(), None

    def train_dataloader(self) -> RolloutDataset:
        """The dataset itself: a DataLoader has nothing to add, and draws from the global generator."""
        assert self.trainer is not None
        module: Any = self.trainer.lightning_module
        num_minibatches, chunk_length = self.plan_minibatches(module.policy, self.trainer.world_size)
        self._dataset = RolloutDataset(
            module=module,
            collector=self._running_collector,
            targets=self.targets_by_team(module.policy),
            precision=self.trainer.precision_plugin.forward_context,
            rollout_steps=self.rollout_steps,
            passes=self.passes,
            num_minibatches=num_minibatches,
            chunk_length=chunk_length,
            replay_updates=0 if self.replay is None else self.replay.updates,
            fixed_order=self.multi_agent.fixed_order,
        )
        return self._dataset

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch  # it was made there

    def metrics(self) -> Row:
        """The data side of the epoch's row. Call once an epoch, at its end."""
        now = (time.perf_counter(), self.history.env_steps)
        seconds, steps = now[0] - self._clock[0], now[1] - self._clock[1]
        self._clock = now
        self.history.seconds += seconds
        self._warn_of_no_cost()
        timing = {"time/seconds": self.history.seconds, "time/steps_per_second": steps / seconds}
        return self.history.metrics() | self.extra_metrics | self._dataset.metrics | timing | self.stop_clock()

    def stop_clock(self) -> dict[str, float]:
        """Call it before work at an epoch's end that should not count as the update's."""
        return self._running_collector().stop_clock()

    def state_dict(self) -> dict[str, Any]:
        """Whole on rank 0 only, which writes the checkpoint."""
        ranks = self._saved_ranks
        if self._collector is not None:
            ranks = gather_on_first(self._collector.state_dict(self.saves_replay))
        return {"seed": self.seed, "history": self.history.state_dict(), "ranks": ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed, self._saved_ranks = state_dict["seed"], state_dict["ranks"]
        self.history.load_state_dict(state_dict["history"])

    def teardown(self, stage: str) -> None:
        self._saved_ranks = self.state_dict()["ranks"]  # so that saving or fitting again still works
        self.close_envs()

    def on_exception(self, exception: BaseException) -> None:
        undo_changes()
        self.close_envs()

    def _running_collector(self) -> Collector:
        if self._collector is None:
            if len(set(gather(self.history.env_steps))) > 1:
                raise TrainingError("The ranks did not load the same checkpoint. Do all nodes see the run's folder?")
            collector = self._new_collector(self._dataset.module.policy, self._dataset.targets)
            collector.start(self._saved_ranks)
            self._collector, self._saved_ranks = collector, None
            self._clock = (time.perf_counter(), self.history.env_steps)
        return self._collector

    def _new_collector(self, policy: Policy, targets: dict[str, Targets]) -> Collector:
        envs, queue, imitations = self.open_envs(), None, {}
        if self.whole_episodes:
            longest = sizes.longest_episode(self._step_bytes(policy), self.num_envs)
            queue = EpisodeQueue(policy, targets, self.rollout_steps * self.num_envs, longest)
        if self.replay is not None:
            keys, limit = ("env", "env_kwargs", "wrappers", "gamma", "sign_rewards"), self.cost_limit
            task = {f"data.{key}": self.hparams[key] for key in keys} | {"model.lagrangian.cost_limit": limit}
            patience = min(self.total_steps / 4, PATIENCE)
            for team, own in imitators(policy).items():
                imitations[team] = Imitation(self.replay, self._targets(own), task, patience, limit)
        return Collector(envs, policy, targets, self.history, self.seed, queue, imitations)

    def _warn_of_no_cost(self) -> None:
        steps, is_settled = self.history.env_steps, self.history.saw_cost or self._warned_of_no_cost
        if self.cost_limit is not None and not is_settled and steps >= min(self.total_steps / 4, COST_PATIENCE):
            self._warned_of_no_cost = True
            rank_zero_only(log.warning)(
                f"model.lagrangian is set, but no cost has been seen in {steps:,} steps, so the limit does nothing. "
                'An env gives its cost in info["cost"], or as the third of six values from step.'
            )

    def _targets(self, policy: Policy) -> Targets:
        batch_size = self.value_batch_size or sizes.steps_valued_at_once(spaces_of(policy))
        rewards = (self.sign_rewards, self.normalize_rewards)
        return Targets(policy, self.gamma, self.gae_lambda, self.normalize_advantages, batch_size, *rewards)

    def _step_bytes(self, policy: Policy) -> int:
        return sizes.bytes_per_step(self.spec, math.prod(policy.memory_shape or [0]))

    def _take_spaces(self, spec: Spec, num_envs: int) -> None:
        """From the first env, before the others are made."""
        observations = Layout(spec.observation, "obs")
        if observations.left_out:
            rank_zero_only(log.warning)(f"Text is left out of the observation: {', '.join(observations.left_out)}.")
        self.spec = line_up(spec._replace(observation=observations.space), self.multi_agent, self.critic_keys)
        self.num_envs = num_envs
        sizes.check_rollout_fits(sizes.bytes_per_step(self.spec), num_envs, self.rollout_steps)


def _count_or_auto(key: str, value: Any) -> int | None:
    return count_or_none(key, None if value == "auto" else value)
