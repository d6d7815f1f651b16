"""The datamodule: the settings under `data`, and the hooks by which Lightning starts, saves and closes the envs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from multiprocessing import get_all_start_methods
from typing import Any, Literal, get_args

import torch
from gymnasium import Env
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities import rank_zero_only

from lit_ppo.envs.infos import DEFAULT_INFO_KEYS, check_info_keys
from lit_ppo.envs.inspection import abilities_of, actor_groups, spec_of
from lit_ppo.envs.make import ENV_KEYS, MAX_ENVS, Autoreset, EnvMaker, Vectorization
from lit_ppo.envs.simulators.interfaces import TimeOuts
from lit_ppo.envs.spaces.layout import Layout, Spec
from lit_ppo.envs.spaces.masks import MaskSource
from lit_ppo.envs.spaces.padded_spaces import MOST_ITEMS
from lit_ppo.envs.tasks import read_tasks, task_of_each_env
from lit_ppo.envs.workers import MAX_WORKERS, StartMethod
from lit_ppo.iteration import RolloutDataset
from lit_ppo.networks.heads import check_bounds_are_meant
from lit_ppo.networks.policy import PolicySpec
from lit_ppo.rollout.collector import Collector, History
from lit_ppo.rollout.evaluation import EvaluationEnvs
from lit_ppo.rollout.plan import bytes_per_step, check_rollout_fits, default_minibatches
from lit_ppo.rollout.rank_state import RankState
from lit_ppo.runs.assemble import Assembly
from lit_ppo.runs.building import make_spec
from lit_ppo.runs.internals import received_arguments
from lit_ppo.runs.settings import MultiAgentConfig, ReplayConfig, SelfPlayConfig
from lit_ppo.seams import Plugin, RolloutSource
from lit_ppo.support.distributed import gather, gather_on_first
from lit_ppo.support.errors import BadInput, TrainingError, choice, count, count_or_none, number, section
from lit_ppo.support.plugins import named_choices
from lit_ppo.support.seeding import Stream, derive_seed, seed_globals, test_seeds
from lit_ppo.types import Row, with_suffix

OWN_COLUMNS = ("rollout/return", "signal/", "env/")  # prefixes of the rollout's statistics that are logged unchanged
# A user's batch source may not have these names, since built-in metrics and checkpoint entries use them.
TAKEN_NAMES = ("replay", "demonstrations", "ppo", "queue", "rollout_source", "rewards", "roller", "self_play", "turns")


class RolloutDataModule(LightningDataModule):
    """The envs, and how their rollouts become minibatches. A section, such as `replay`, may be given as a dict.

    Args:
        env: A Gymnasium id, an id after `envpool:`, `vmas:`, `mjlab:`, `mani_skill:` or `openspiel:`, or a class or
            function that makes the env, or its dotted path.
        env_kwargs: Keyword arguments for the env.
        wrappers: Wrappers to put around the env, in order. Each is a dotted path, or `{class_path: ..., init_args:
            {...}}`.
        tasks: Variants of the env to share the envs among, by name. Each may set `env`, `env_kwargs` and `wrappers`,
            and a `weight` for its share.
        num_envs: The number of envs in each process.
        vectorization: `sync` steps the envs in turn, `async` in worker processes, and `native` uses the env's own
            vector form.
        num_workers: The number of worker processes under `async`, among which the envs are divided. By default, each
            env has its own.
        start_method: How `async` starts its workers. Use `spawn` or `forkserver` for an env that cannot be forked.
        total_steps: The run's length in env steps, summed over all processes. Schedules follow it, and the epoch that
            reaches it is the last.
        rollout_steps: The steps that each env takes in an epoch, which is one rollout.
        passes: The number of passes over each rollout. The PPO paper calls these epochs.
        num_minibatches: The number of minibatches in a pass. `auto` is one for every 128 steps of a rollout, from 4
            to 16.
        minibatch_size: The largest number of steps in one process's minibatch. If set, it replaces `num_minibatches`.
            In a turn-based game, it is the mean size.
        chunk_length: The number of consecutive steps that stay together in a minibatch. 1 shuffles single steps, and
            `rollout_steps` keeps whole sequences. `auto` is 16 for a network with memory, and otherwise 1.
        whole_episodes: Train only on finished episodes. Steps that do not fit in an epoch wait for the next.
        gamma: The discount.
        gae_lambda: GAE's lambda. Lower values give more bias, and higher values more variance.
        normalize_rewards: Train on rewards divided by the standard deviation of the discounted return. Logged returns
            stay raw.
        sign_rewards: Train on the sign of each reward. Logged returns stay raw.
        reward_weight: Multiplies the env's reward for training. 0 trains on `model.signals` alone. Logged returns stay
            raw.
        normalize_advantages: Standardise each rollout's advantages.
        value_batch_size: The largest number of steps that the critic evaluates at once. `auto` is 4096, or fewer for
            large observations.
        critic_keys: Entries of a Dict observation that only the critic sees.
        actor_keys: The only entries of a Dict observation that the actor sees. The default is its group `policy` or
            `actor`, or else all but `critic`.
        info_keys: Entries of `info` to log as `episode/<key>`: a list, or a mapping to `last`, `mean`, `sum` or
            `total`. Only a `total` counts an episode that never gave the entry, as 0.
        max_items: The largest number of items in a Sequence observation, or of nodes in a Graph. Smaller ones are
            padded to this size.
        action_mask: Whose mask to use, if the env's `method`, `info` and `observation` give masks that disagree.
        autoreset: When the next episode starts, for a vector env that does not declare it: `same_step` or `next_step`.
        time_outs: Which of a simulator's endings are bootstrapped, where it leaves that open: those that it has
            `flagged`, or those `at_limit`, where an episode reaches its `max_episode_length`.
        rollout_source: How each epoch's experience is collected: `staggered`, or your own `RolloutSource`. By default,
            each env takes `rollout_steps` steps.
        batch_sources: Your own `BatchSource`s, by name. They yield further batches after PPO's passes.
        replay: The replay buffer of past episodes. `{}`, or any of its keys, turns self-imitation on.
        demonstrations: A Minari dataset, by folder or id, to imitate beside the agent's own successes. It turns
            self-imitation on.
        multi_agent: How the agents of a PettingZoo env are trained.
        self_play: Games of a turn-based env against past policies. `{}`, or any of its keys, turns them on.
    """

    spec: PolicySpec  # from `open_envs` on

    def __init__(
        self,
        env: str | Callable[..., Any] = "CartPole-v1",
        env_kwargs: dict = {},  # noqa: B006 (copied below; `--print_config` should show {})
        wrappers: list[str | dict | Callable[..., Any]] = [],  # noqa: B006
        num_envs: int = 16,
        vectorization: Vectorization = "sync",
        total_steps: int = 100_000,
        rollout_steps: int = 128,
        passes: int = 4,
        num_minibatches: int | Literal["auto"] = "auto",
        minibatch_size: int | None = None,
        chunk_length: int | Literal["auto"] | None = "auto",
        whole_episodes: bool = False,
        gamma: float = 0.995,
        gae_lambda: float = 0.9,
        normalize_rewards: bool = False,
        sign_rewards: bool = False,
        normalize_advantages: bool = True,
        value_batch_size: int | Literal["auto"] | None = "auto",
        replay: ReplayConfig | None = None,
        multi_agent: MultiAgentConfig = MultiAgentConfig(),  # noqa: B008 (never changed)
        critic_keys: list[str] = [],  # noqa: B006
        info_keys: list[str] | dict = [],  # noqa: B006
        rollout_source: str | dict | type[RolloutSource] | None = None,
        batch_sources: dict = {},  # noqa: B006
        start_method: StartMethod | None = None,
        autoreset: Autoreset | None = None,
        actor_keys: list[str] = [],  # noqa: B006
        demonstrations: str | None = None,
        self_play: SelfPlayConfig | None = None,
        max_items: int | None = None,
        num_workers: int | None = None,
        action_mask: MaskSource | None = None,
        time_outs: TimeOuts | None = None,
        tasks: dict | None = None,
        reward_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.received_arguments = received_arguments()
        self.save_hyperparameters(ignore=ENV_KEYS, logger=False)  # or they are deep-copied
        self.hparams.update({name: self.received_arguments[name] for name in ENV_KEYS})
        self.multi_agent = section("data.multi_agent", MultiAgentConfig, multi_agent or {})
        self.critic_keys = sorted(_as_list(critic_keys))
        self.actor_keys = sorted(_as_list(actor_keys))
        if self.critic_keys and self.actor_keys:
            raise BadInput("Set data.actor_keys or data.critic_keys, not both: the actor sees all but the critic_keys.")
        self.info_keys = check_info_keys(info_keys)
        self.env_maker = EnvMaker(
            env,
            kwargs=dict(env_kwargs or {}),
            wrappers=tuple(_as_list(wrappers)),
            vectorization=choice("data.vectorization", vectorization, get_args(Vectorization)),
            with_state=self.multi_agent.method != "ippo",
            info_keys=self.info_keys,
            start_method=start_method and choice("data.start_method", start_method, get_all_start_methods()),
            autoreset=autoreset and choice("data.autoreset", autoreset, get_args(Autoreset)),
            max_items=None if max_items is None else count("data.max_items", max_items, high=MOST_ITEMS),
            mask_source=action_mask and choice("data.action_mask", action_mask, get_args(MaskSource)),
            time_outs=time_outs and choice("data.time_outs", time_outs, get_args(TimeOuts)),
            num_workers=None if num_workers is None else count("data.num_workers", num_workers, high=MAX_WORKERS),
            tasks=read_tasks("data.tasks", tasks),
        )
        has_workers = self.env_maker.vectorization == "async"
        if num_workers is not None and not has_workers:
            raise BadInput("data.num_workers needs data.vectorization: async. Set that, or set it to null.")
        has_a_worker_each = has_workers and num_workers is None
        self.num_envs = count("data.num_envs", num_envs, high=MAX_WORKERS if has_a_worker_each else MAX_ENVS)
        if self.num_envs < len(self.env_maker.tasks):
            raise BadInput(f"data.num_envs must be at least {len(self.env_maker.tasks)}, one for each of data.tasks.")
        self.total_steps = count("data.total_steps", total_steps)
        self.rollout_steps = count("data.rollout_steps", rollout_steps)
        self.passes = count("data.passes", passes, high=1_000_000)
        self.minibatch_size = count_or_none("data.minibatch_size", minibatch_size)
        self.chunk_length = _count_or_auto("data.chunk_length", chunk_length)
        if num_minibatches == "auto":
            num_minibatches = default_minibatches(self.num_envs * self.rollout_steps, self.chunk_length or 1)
        self.num_minibatches = self.hparams["num_minibatches"] = count("data.num_minibatches", num_minibatches)
        self.whole_episodes = whole_episodes
        self.gamma = number("data.gamma", gamma, 0, 1)
        self.gae_lambda = number("data.gae_lambda", gae_lambda, 0, 1)
        self.normalize_rewards = normalize_rewards
        self.sign_rewards = sign_rewards
        self.reward_weight = number("data.reward_weight", reward_weight)
        self.normalize_advantages = normalize_advantages
        self.value_batch_size = _count_or_auto("data.value_batch_size", value_batch_size)
        self.demonstrations = self.hparams["demonstrations"] = demonstrations and str(demonstrations)  # or a Path
        self.replay = section("data.replay", ReplayConfig, (replay or {}) if demonstrations else replay)
        self.self_play = section("data.self_play", SelfPlayConfig, self_play)
        self.rollout_source = rollout_source or RolloutSource
        self.batch_sources = named_choices("data.batch_sources", batch_sources or {}, TAKEN_NAMES)

        self.history = History(self.total_steps)
        self.evaluation_envs = EvaluationEnvs()
        self.assembly: Assembly | None = None  # of the present fit, or of the last
        self._envs: VectorEnv | None = None
        self._trained_groups: list[str] = []
        self._is_running = False
        self._saves_large = True
        self._saved_ranks: list[Any] | None = None  # each rank's state, while the envs are not running

    # A fit. `runs/assemble.py` builds its parts, which need the model.

    def train_dataloader(self) -> RolloutDataset:
        """Return the dataset itself. A DataLoader is not needed, and would draw from torch's global generator."""
        assert self.assembly is not None, "A RolloutDataModule needs a PPO: call trainer.fit(PPO(), datamodule=...)."
        return self.assembly.dataset

    def metrics(self) -> Row:
        """Return the epoch's metrics of episodes, reward signals and envs."""
        row = self.history.metrics() | {with_suffix("rollout/return", task): None for task in self.history.windows()}
        return row | {name: value for name, value in self.collector.stats.items() if name.startswith(OWN_COLUMNS)}

    def start_history(self, is_new_run: bool) -> History:
        """Return the history that a fit goes on from. A checkpoint may still be loaded into it."""
        if is_new_run:
            self.history = History(self.total_steps, seed=gather(torch.initial_seed())[0])  # from `seed_everything`
            self._saved_ranks = None
        task_of_env = task_of_each_env(self.env_maker.tasks, self.num_envs) if self.env_maker.tasks else ()
        self.history = replace(self.history, total_steps=self.total_steps, task_of_env=task_of_env)
        return self.history

    def use_assembly(self, assembly: Assembly) -> None:
        self.assembly = assembly

    def start(self) -> bool:
        """Reset or restore the envs, unless they are running. Return whether they were started."""
        if self._is_running:
            return False
        if len(set(gather(self.history.env_steps))) > 1:
            raise TrainingError("The ranks did not load the same checkpoint. Do all nodes see the run's folder?")
        check_bounds_are_meant(self.collector.policy)  # only now has any checkpoint been loaded
        self.rank_state.start(self._saved_ranks)
        self._is_running = True
        self._saved_ranks = None
        return True

    @property
    def rank_state(self) -> RankState:
        assert self.assembly is not None
        return self.assembly.rank_state

    @property
    def collector(self) -> Collector:
        return self.rank_state.collector

    @property
    def source_plugins(self) -> dict[str, Plugin]:
        return {} if self.assembly is None else self.collector.plugins

    @property
    def progress(self) -> float:
        return self.history.env_steps / self.total_steps

    # The envs

    def make_env(self) -> Any:
        """Return a new wrapped env, for an agent to play in. The caller must close it."""
        return self.env_maker.wrapped()

    def open_envs(self) -> VectorEnv:
        """Make the envs unless they exist. Bad env settings are refused here."""
        if self._envs is None:
            with torch.random.fork_rng(devices=[]):  # an env that calls `manual_seed` must not override the run's seed
                # Seed each rank differently, so that simulators generate different terrains. The rank comes from
                # Lightning, since torch.distributed may not be set up yet.
                if rank := getattr(rank_zero_only, "rank", 0):
                    seed_globals(torch.initial_seed(), rank)
                self._envs = self.env_maker.vector(self.num_envs, self._take_spaces)
        return self._envs

    def envs_that_give(self, info_keys: dict[str, str]) -> VectorEnv:
        """Return envs that pass on these entries of `info`. Those that drop all other entries are made again."""
        is_filtered = self.spec.teams or abilities_of(self.open_envs()).has_separate_envs
        if is_filtered and info_keys | DEFAULT_INFO_KEYS != self.env_maker.info_keys | DEFAULT_INFO_KEYS:
            self.close_envs()
        self.env_maker = replace(self.env_maker, info_keys=info_keys)
        return self.open_envs()

    def show_as_trained(self, trained: PolicySpec, hides_text: bool) -> None:
        """Show the actor the groups that a trained policy saw, whatever the default is, and no text if it saw none."""
        if hides_text:
            if self._envs is not None and self.spec.env_spec.has_text:
                self.close_envs()
            self.env_maker = replace(self.env_maker, hides_text=True)
        if isinstance(trained, Spec) and isinstance(trained.observation, Dict):
            self._trained_groups = list(trained.observation)
            if self._envs is not None and isinstance(self.spec, Spec):
                self._take_spaces(self._envs, self.num_envs)

    def close_envs(self) -> None:
        self.evaluation_envs.close()
        if self._envs is not None:
            self._envs.close()
        self._envs = None
        self._is_running = False

    def _take_spaces(self, env: Env | VectorEnv, num_envs: int) -> None:
        """Take the spaces from the first env, before the others are made."""
        spec = spec_of(env)
        actor_keys = self.actor_keys or ([] if self.critic_keys else self._trained_groups or actor_groups(env))
        spec = spec._replace(observation=Layout(spec.observation, "obs").space)
        self.spec = make_spec(spec, self.multi_agent, self.critic_keys, actor_keys)
        self.num_envs = num_envs
        for name in self.env_maker.tasks.keys() & {*self.spec.teams, *chain(*self.spec.teams.values())}:
            raise BadInput(f"data.tasks.{name} has the name of a team or an agent, whose return is logged under it.")
        check_rollout_fits(bytes_per_step(self.spec), num_envs, self.rollout_steps)

    # Lightning's other hooks

    def setup(self, stage: str) -> None:
        if not self.history.epochs:  # the episodes of `validate` follow from the seed too
            self.start_history(is_new_run=True)

    def val_dataloader(self) -> range:
        """Return one batch, which is the seed of the first episode to play."""
        first = derive_seed(self.history.seed, Stream.EVALUATION)
        return range(first, first + 1)

    def test_dataloader(self) -> range:
        return test_seeds(0, 1)

    def predict_dataloader(self) -> range:
        return self.test_dataloader()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # it is already on the device

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state. It is complete only on rank 0, which writes the checkpoint."""
        ranks = gather_on_first(self.rank_state.save(self._saves_large)) if self._is_running else self._saved_ranks
        return {"seed": self.history.seed, "history": self.history.state_dict(), "ranks": ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history.load_state_dict(state_dict["history"], state_dict["seed"])
        self._saved_ranks = state_dict["ranks"]

    @contextmanager
    def without_large_sources(self) -> Iterator[None]:
        """Within the block, `state_dict` leaves out the replay and other large batch sources."""
        self._saves_large = False
        try:
            yield
        finally:
            self._saves_large = True

    def teardown(self, stage: str) -> None:
        self._saved_ranks = self.state_dict()["ranks"]  # so that saving or fitting again still works
        self.close_envs()

    def on_exception(self, exception: BaseException) -> None:
        self.close_envs()


def _as_list(value: Any) -> list[Any]:
    """Accept one item, or nothing, in place of a list."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _count_or_auto(key: str, value: int | Literal["auto"] | None) -> int | None:
    return None if value == "auto" else count_or_none(key, value)
