"""Putting a datamodule's collector together, and joining it to the model."""

from typing import Any

import torch
from gymnasium.vector import VectorEnv

from lit_ppo.algorithms.targets import STEP_COLUMNS, TargetConfig
from lit_ppo.envs.infos import check_info_keys
from lit_ppo.envs.tensor_envs import TensorEnvs
from lit_ppo.features.games.self_play import SelfPlay
from lit_ppo.features.games.source import Turns
from lit_ppo.features.imitation.demonstrations import Demonstrations
from lit_ppo.features.imitation.ranked import RankedBuffer
from lit_ppo.features.imitation.sil_buffer import SILBuffer
from lit_ppo.features.whole_episodes import WholeEpisodes
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout import sizes
from lit_ppo.rollout.collector import Collector
from lit_ppo.rollout.roller import Roller
from lit_ppo.rollout.tensor_roller import TensorRoller
from lit_ppo.seams import BatchSource, RolloutSource
from lit_ppo.support.plugin_state import PluginState
from lit_ppo.support.plugins import asked_for, attach, build_plugin
from lit_ppo.types import with_suffix

REPLAY_PATIENCE = 100_000  # warn if no episode enters a replay for this many env steps
REPLAY_KEYS = ("env", "env_kwargs", "wrappers", "gamma", "sign_rewards")  # what a replay's returns depend on


def build_collector(data: Any, model: Any, chunk_length: int) -> Collector:
    """Return a collector with the rollout source and the batch sources that `data` asks for, and no roller yet."""
    policy, source = model.policy, build_plugin("data.rollout_source", data.rollout_source, RolloutSource)
    collector = Collector(policy, data.history, data.rollout_steps)
    collector.add("rollout_source", source)
    longest = sizes.longest_episode(sizes.bytes_per_step(data.spec, policy, chunk_length), data.num_envs)
    size = _target_config(data, policy, chunk_length).value_batch_size
    if data.self_play is not None:
        collector.add("self_play", source := SelfPlay(source, data.self_play, data.total_steps))
    if data.spec.is_turn_based:
        collector.add("turns", Turns(source, data.whole_episodes, longest, size))
    elif data.whole_episodes:
        collector.add("queue", WholeEpisodes(source, data.rollout_steps * data.num_envs, longest, size, chunk_length))
    if data.replay is not None:
        settings = {f"data.{key}": data.hparams[key] for key in REPLAY_KEYS}
        patience, limits = min(data.total_steps / 4, REPLAY_PATIENCE), model.signals.limits
        buffer = RankedBuffer if data.replay.admit == "ranked" else SILBuffer
        for key, own in policy.imitators.items():
            targets = _target_config(data, own, chunk_length)
            collector.add("replay", buffer(data.replay, targets, settings, patience, limits), key)
    if data.demonstrations:
        shown = Demonstrations(data.demonstrations, data.replay, _target_config(data, policy, chunk_length))
        collector.add("demonstrations", shown)
    for name, given in data.batch_sources.items():
        for key in policy.actor_critics:
            collector.add(name, build_plugin(f"data.batch_sources.{name}", given, BatchSource), key)
    for _, batch_source in collector.batch_sources:
        attach(batch_source, batch_source.name, batch_source.policy)
    return collector


def plugin_requests(model: Any, collector: Collector) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the columns that the model and all plug-ins ask for, and the entries of `info` that they need."""
    plugins = [*model.plugins.values(), *collector.plugins.values()]
    columns = asked_for("columns", [model, *plugins])
    keys = [*asked_for("info_keys", plugins), *(name for name in columns if name not in STEP_COLUMNS)]
    return columns, check_info_keys(dict.fromkeys(keys, "total"))


def build_roller(envs: VectorEnv, policy: Policy, info_keys: dict[str, str], device: torch.device) -> Roller:
    roller: Any = TensorRoller if isinstance(envs, TensorEnvs) else Roller
    # `History` keeps the recent episodes. If the roller did too, their infos would make the checkpoint large.
    return roller(envs, policy.act, device=device, window=0, keep=True, info_keys=info_keys)


def join_to_model(data: Any, model: Any, columns: tuple[str, ...], device: torch.device, chunk_length: int) -> None:
    """Give the model the target settings and the sources' weights, and tell the collector what each rank saves."""
    collector = data.collector
    for plugin in collector.plugins.values():
        if isinstance(plugin, RolloutSource):
            plugin.roller = collector.roller
            attach(plugin, plugin.name, plugin.policy)
    model.adopt(dict(pair for name, own in collector.plugins.items() for pair in own.named_parameters(name)))
    configs = {name: _target_config(data, own, chunk_length) for name, own in model.policy.actor_critics.items()}
    model.build_targets(configs, columns)

    plugins = {f"model.{name}": plugin for name, plugin in model.plugins.items()} | collector.plugins
    plugins |= {f"model.extra_losses.{name}": term for name, term in model.extra_losses.plain_modules.items()}
    collector.parts = {name: PluginState(own, device) for name, own in plugins.items()}
    collector.parts |= {with_suffix("rewards", name): own.scaler for name, own in model.targets.items() if own.scaler}
    collector.parts |= {f"model.schedules.{key}": entry for key, entry in model.schedules.entries.items()}


def _target_config(data: Any, policy: Policy, chunk_length: int) -> TargetConfig:
    size = data.value_batch_size or sizes.steps_valued_at_once(policy.spec.env_spec)
    flags = data.normalize_advantages, data.normalize_rewards, data.sign_rewards
    return TargetConfig(data.gamma, *flags, size, chunk_length)
