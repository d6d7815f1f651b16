"""The data side's settings, and its place in Lightning's life cycle."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from gymnasium.vector import VectorEnv
from pytorch_lightning import LightningDataModule

from lit_ppo.batch import Batch
from lit_ppo.data.collector import Collector
from lit_ppo.data.dataset import RolloutDataset
from lit_ppo.data.history import History
from lit_ppo.data.targets import Targets
from lit_ppo.distributed import gather
from lit_ppo.envs.adapter import spec_of
from lit_ppo.envs.make import EnvMaker
from lit_ppo.errors import BadInput, TrainingError, count, count_or_none, number
from lit_ppo.metrics import Row
from lit_ppo.plain import plain
from lit_ppo.spaces import Layout, Spec, shape_of

MAX_ENVS = 65_536
BYTES_PER_STEP = 128  # flags, rewards, values, targets and indices, beside the observation and the action
VALUED_AT_ONCE = 2**22  # numbers of observation, when `value_batch_size` is not set


class RolloutDataModule(LightningDataModule):
    """The envs, and how their rollouts become minibatches.

    Args:
        env: A Gymnasium id (also `module:Id`), or the dotted path of a class or function that returns a Gymnasium
            `Env` or `VectorEnv`. In Python, also the class or function itself.
        env_kwargs: Passed to it.
        num_envs: Envs in each process.
        total_steps: Env steps over all processes. It drives every schedule, and the run ends with the epoch that
            reaches it.
        rollout_steps: Steps of each env in an epoch.
        passes: Passes over each rollout: the PPO paper's epochs.
        num_minibatches: Minibatches in a pass.
        minibatch_size: The most steps in one process's minibatch. If set, it decides their number.
        gamma: The discount.
        gae_lambda: GAE's trade between bias (0) and variance (1).
        normalize_rewards: Train on rewards divided by the deviation of the discounted return. Logged returns stay raw.
        normalize_advantages: Standardise each rollout's advantages.
        value_batch_size: The most steps valued at once. By default it follows the observation's size.
    """

    spec: Spec
    _clock: tuple[float, int]  # the time and the env steps at the last row

    def __init__(
        self,
        env: str | Callable[..., Any] = "CartPole-v1",
        env_kwargs: dict = {},  # noqa: B006 (copied below; `--print_config` should show {})
        num_envs: int = 8,
        total_steps: int = 100_000,
        rollout_steps: int = 128,
        passes: int = 10,
        num_minibatches: int = 4,
        minibatch_size: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        normalize_rewards: bool = False,
        normalize_advantages: bool = True,
        value_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["env", "env_kwargs"])  # Lightning would deep-copy them
        self.hparams.update(plain({"env": env, "env_kwargs": env_kwargs}))
        self.env_maker = EnvMaker(env, dict(env_kwargs or {}))
        self.num_envs = count("data.num_envs", num_envs, high=MAX_ENVS)
        self.total_steps = count("data.total_steps", total_steps)
        self.rollout_steps = count("data.rollout_steps", rollout_steps)
        self.passes = count("data.passes", passes, high=1_000_000)
        self.num_minibatches = count("data.num_minibatches", num_minibatches)
        self.minibatch_size = count_or_none("data.minibatch_size", minibatch_size)
        self.gamma = number("data.gamma", gamma, 0, 1)
        self.gae_lambda = number("data.gae_lambda", gae_lambda, 0, 1)
        self.normalize_rewards = normalize_rewards
        self.normalize_advantages = normalize_advantages
        self.value_batch_size = count_or_none("data.value_batch_size", value_batch_size)

        self.seed = 0
        self.history = History()
        self.extra_metrics: Row = {}  # callbacks add to the epoch's row here
        self._envs: VectorEnv | None = None
        self._collector: Collector | None = None
        self._saved_ranks: list[dict[str, Any]] | None = None  # the collectors' state while none is running

    @property
    def progress(self) -> float:
        return self.history.env_steps / self.total_steps

    def open_envs(self) -> VectorEnv:
        """Make the envs unless they exist. Bad env settings are refused here."""
        if self._envs is None:
            with torch.random.fork_rng(devices=[]):  # or an env that calls `manual_seed` would make all seeds one
                self._envs = self.env_maker.vector(self.num_envs, self._check_size)
            self.num_envs, self.spec = self._envs.num_envs, spec_of(self._envs)
        return self._envs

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
        size = sum(math.prod(shape_of(leaf)) for leaf in Layout(self.spec.observation, "obs").leaves.values())
        value_batch_size = self.value_batch_size or min(max(VALUED_AT_ONCE // size, 1), 4096)
        learner: Any = self.trainer.lightning_module
        self._dataset = RolloutDataset(
            learner=learner,
            collector=self._running_collector,
            targets=Targets(self.gamma, self.gae_lambda, self.normalize_advantages, value_batch_size),
            precision=self.trainer.precision_plugin.forward_context,
            rollout_steps=self.rollout_steps,
            passes=self.passes,
            num_minibatches=self._minibatches(self.num_envs),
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
        timing = {"time/seconds": self.history.seconds, "time/steps_per_second": steps / seconds}
        return self.history.metrics() | self.extra_metrics | self._dataset.metrics | timing

    def state_dict(self) -> dict[str, Any]:
        ranks = self._saved_ranks if self._collector is None else gather(self._collector.state_dict())
        return {"seed": self.seed, "history": self.history.state_dict(), "ranks": ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed, self._saved_ranks = state_dict["seed"], state_dict["ranks"]
        self.history.load_state_dict(state_dict["history"])

    def teardown(self, stage: str) -> None:
        self._saved_ranks = self.state_dict()["ranks"]  # so that saving or fitting again still works
        self.close_envs()

    def on_exception(self, exception: BaseException) -> None:
        self.close_envs()

    def _running_collector(self) -> Collector:
        if self._collector is None:
            if len(set(gather(self.history.env_steps))) > 1:
                raise TrainingError("The ranks did not load the same checkpoint. Do all nodes see the run's folder?")
            gamma = self.gamma if self.normalize_rewards else None
            collector = Collector(self.open_envs(), self._dataset.learner.policy, self.history, self.seed, gamma)
            collector.start(self._saved_ranks)
            self._collector, self._saved_ranks = collector, None
            self._clock = (time.perf_counter(), self.history.env_steps)
        return self._collector

    def _minibatches(self, num_envs: int) -> int:
        steps = num_envs * self.rollout_steps
        if self.minibatch_size is not None:
            return math.ceil(steps / self.minibatch_size)
        if self.num_minibatches > steps:
            raise BadInput(
                f"data.num_minibatches is {self.num_minibatches}, but data.num_envs x data.rollout_steps gives only "
                f"{steps} steps a rollout."
            )
        return self.num_minibatches

    def _check_size(self, spec: Spec, num_envs: int) -> None:
        leaves = [
            *Layout(spec.observation, "obs").leaves.values(),
            *3 * [*Layout(spec.action, "action").leaves.values()],
        ]
        per_step = BYTES_PER_STEP + sum(math.prod(shape_of(leaf)) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        needed, limit = per_step * num_envs * self.rollout_steps, psutil.virtual_memory().total // 2
        if needed > limit:
            raise BadInput(
                f"data.num_envs x data.rollout_steps = {num_envs:,} x {self.rollout_steps:,} needs about "
                f"{needed // 2**30:,} GiB a rollout. The limit is half of this machine's memory: {limit // 2**30} GiB."
            )
        self._minibatches(num_envs)
