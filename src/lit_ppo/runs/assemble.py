"""Putting a fit together from a `PPO` and a `RolloutDataModule`, for the command line and a plain Trainer alike."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from pytorch_lightning import Trainer

from lit_ppo.algorithms.targets import STEP_COLUMNS, TargetConfig
from lit_ppo.envs.infos import check_info_keys
from lit_ppo.envs.make import ENV_KEYS
from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.iteration import RolloutDataset
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout import plan as sizes
from lit_ppo.rollout.collector import Collector
from lit_ppo.rollout.plan import Plan
from lit_ppo.rollout.rank_state import QUEUE, Part, RankState, UsersPart
from lit_ppo.rollout.roller import Roller
from lit_ppo.rollout.tensor_roller import TensorRoller
from lit_ppo.rollout.working_memory import check_working_memory
from lit_ppo.runs.compiling import Compiling, choose_compiler
from lit_ppo.runs.loose_state import LooseState
from lit_ppo.seams import BatchSource, Plugin, RolloutSource
from lit_ppo.support.distributed import forget_warnings
from lit_ppo.support.imports import Choice
from lit_ppo.support.plugins import asked_for, build_plugin
from lit_ppo.support.trees import as_tensors
from lit_ppo.support.user_state import PluginState
from lit_ppo.types import with_suffix

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO

CHUNK_LENGTH = 16  # for a network with memory, when `data.chunk_length` is auto
TASK_KEYS = (*ENV_KEYS, "gamma", "sign_rewards")  # what an episode's returns depend on


class Assembly(NamedTuple):
    """The data side of one fit."""

    dataset: RolloutDataset
    rank_state: RankState
    needed_keys: tuple[str, ...]  # the entries of `info` that plug-ins cannot do without


def assemble(model: "PPO", data: "RolloutDataModule", trainer: Trainer) -> Assembly:
    """Build all that a fit needs, and refuse bad settings. The envs are reset later, once any checkpoint is read."""
    forget_warnings()
    policy = build_model(model, data)
    plan = make_plan(model, data, trainer.world_size)
    history = data.start_history(is_new_run=trainer.current_epoch == 0)
    device = trainer.strategy.root_device

    rollout_sources = _rollout_sources(data, policy, plan)
    batch_sources = _batch_sources(data, policy, plan)
    plugins = [*model.plugins.values(), *rollout_sources.values(), *(source for _, source in batch_sources)]
    columns = asked_for("columns", [model, *plugins])
    needed_keys = _info_keys(plugins, columns)

    # A limit is on an episode's total, whatever `data.info_keys` says.
    limited = dict.fromkeys(plan.limits.keys() & needed_keys, "total")
    envs = data.envs_that_give(needed_keys | data.info_keys | limited)
    roller_class: type[Roller] = TensorRoller if isinstance(envs, TensorVectorEnv) else Roller
    roller = roller_class(
        envs,
        policy.act,  # until the rollout source hands it each epoch's `Actor`
        memory=as_tensors(policy.blank_memory(envs.num_envs), device),
        device=device,
        keep=True,
        info_keys=data.env_maker.info_keys,
    )
    for name, source in rollout_sources.items():
        source.attach_to(roller, name, policy)
    collector = Collector(policy, roller, history, plan.rollout_steps, [*rollout_sources.values()], batch_sources)

    model.follow_plan(plan, columns, collector.plugins, choose_compiler(model, plan, collector, trainer))
    rank_state = _rank_state(model, data, trainer, collector)
    return Assembly(RolloutDataset(model, collector, plan), rank_state, tuple(needed_keys))


def build_model(model: "PPO", data: "RolloutDataModule") -> Policy:
    """Make the envs, and build the model for their spaces. A trained policy gets the inputs that it had."""
    if model.is_built:
        data.show_as_trained(model.policy.spec, model.policy.env_notes.hides_text)
    data.open_envs()
    model.build_once(data.spec)
    return model.policy


def make_plan(model: "PPO", data: "RolloutDataModule", ranks: int) -> Plan:
    """Work out the fit's sizes, and refuse those that would not fit in memory."""
    policy = model.policy
    steps = data.spec.steps_per_stream(data.rollout_steps)
    chunk_length = min(data.chunk_length or (CHUNK_LENGTH if policy.memory_shape else 1), steps)
    step_bytes = sizes.bytes_per_step(data.spec, policy, chunk_length)
    sizes.check_rollout_fits(step_bytes, data.num_envs, data.rollout_steps)
    replayed = 0
    if data.replay is not None:
        replay_bytes = sum(sizes.bytes_per_replayed_step(team, chunk_length) for team in policy.imitators.values())
        sizes.check_replay_fits("data.replay.capacity", data.replay.capacity, replay_bytes, ranks)
        replayed = min(data.replay.batch_size, data.replay.capacity)

    minibatches = {}
    for team, (spec, agents) in data.spec.streams.items():
        streams = data.num_envs * agents
        # Whole episodes lie end to end, as if from one env.
        shape = (steps * data.num_envs, agents) if data.whole_episodes else (steps, streams)
        minibatches[team] = sizes.count_minibatches(*shape, chunk_length, data.num_minibatches, data.minibatch_size)
        trained = {"minibatch_size": steps * streams // minibatches[team], "replay.batch_size": replayed}
        valued = min(data.value_batch_size or sizes.steps_valued_at_once(spec), steps * streams)
        check_working_memory(policy.actor_critics[team], chunk_length, trained, valued, streams)

    task = {f"data.{key}": data.hparams[key] for key in TASK_KEYS if key in data.hparams}
    return Plan(
        total_steps=data.total_steps,
        num_envs=data.num_envs,
        rollout_steps=data.rollout_steps,
        passes=data.passes,
        targets=TargetConfig(
            gamma=data.gamma,
            gae_lambda=data.gae_lambda,
            normalize_advantages=data.normalize_advantages,
            normalize_rewards=data.normalize_rewards,
            sign_rewards=data.sign_rewards,
            reward_weight=data.reward_weight,
            chunk_length=chunk_length,
        ),
        minibatches=minibatches,
        has_fixed_size=not data.spec.is_turn_based,
        fixed_order=data.multi_agent.fixed_order,
        value_batch_size=data.value_batch_size,
        longest_episode=sizes.longest_episode(step_bytes, data.num_envs),
        limits=model.signals.limits,
        task=task | ({} if data.reward_weight == 1 else {"data.reward_weight": data.reward_weight}),
    )


def _rollout_sources(data: "RolloutDataModule", policy: Policy, plan: Plan) -> dict[str, RolloutSource]:
    """Build `data.rollout_source`, and then each source that another key wraps around it."""
    wrappers: dict[str, Choice] = {}
    if data.self_play is not None:
        wrappers["self_play"] = data.self_play.as_source()
    if outer := policy.outer_sources(data.whole_episodes):
        wrappers |= outer
    elif data.whole_episodes:
        wrappers[QUEUE] = "lit_ppo.features.whole_episodes.WholeEpisodes"
    source = build_plugin("data.rollout_source", data.rollout_source, RolloutSource, run_plan=plan)
    sources = {"rollout_source": source}
    for name, choice in wrappers.items():
        source = sources[name] = build_plugin("data", choice, RolloutSource, source, run_plan=plan)
    return sources


def _batch_sources(data: "RolloutDataModule", policy: Policy, plan: Plan) -> list[tuple[str, BatchSource]]:
    """Build an instance of each batch source for each team that it serves."""
    wanted: list[tuple[str, Choice, Iterable[str]]] = []
    if data.replay is not None:
        wanted.append(("replay", data.replay.as_source(), policy.imitators))
        if data.demonstrations:
            wanted.append(("demonstrations", data.replay.as_demonstrations(data.demonstrations), [""]))
    wanted += [(name, choice, policy.actor_critics) for name, choice in data.batch_sources.items()]
    built = [
        (name, team, build_plugin(f"data.batch_sources.{name}", choice, BatchSource, run_plan=plan))
        for name, choice, teams in wanted
        for team in teams
    ]
    for name, team, source in built:
        source.attach(name, policy.actor_critics.get(team, policy))
    return [(team, source) for _, team, source in built]


def _info_keys(plugins: list[Plugin], columns: tuple[str, ...]) -> dict[str, str]:
    keys = [*asked_for("info_keys", plugins), *(name for name in columns if name not in STEP_COLUMNS)]
    return check_info_keys(dict.fromkeys(keys, "total"))


def _rank_state(model: "PPO", data: "RolloutDataModule", trainer: Trainer, collector: Collector) -> RankState:
    modules = {f"model.{name}": plugin for name, plugin in model.plugins.items()} | collector.plugins
    plain_terms = {f"model.extra_losses.{name}": term for name, term in model.extra_losses.plain_modules.items()}
    users_parts: dict[str, UsersPart] = {
        name: PluginState(module, collector.roller.device) for name, module in (modules | plain_terms).items()
    }
    users_parts["model.attributes"] = LooseState(trainer, model, data)
    others: dict[str, Part] = {f"model.schedules.{key}": entry for key, entry in model.schedules.entries.items()}
    if isinstance(model.compiler, Compiling):
        others["model.compile"] = model.compiler
    for team, targets in model.targets.items():
        if targets.scaler is not None:
            others[with_suffix("rewards", team)] = targets.scaler
    return RankState(collector, users_parts, others)
