"""Refusing a feature that is on but cannot act: before the fit if the settings show it, or else once the envs do."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import TYPE_CHECKING

from gymnasium.spaces import Box

from lit_ppo.envs.inspection import abilities_of, time_limit
from lit_ppo.networks.config import BODY_KEYS, NetworkConfig
from lit_ppo.networks.policy import DEFAULT_HORIZON
from lit_ppo.networks.value_heads import has_own_loss
from lit_ppo.runs.settings import MultiAgentConfig, ReplayConfig, SILConfig
from lit_ppo.support.distributed import warn_once
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import arguments_of

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO

ENDLESS_STEPS = 1000  # of each env, after which a task with no ending and no time limit seems to have none
NEAR = 0.8  # how alike two info keys are, from 0 to 1, if one is a misspelling of the other

Idle = tuple[str, object, str]  # a key, its default, and what it lacks


def check_settings(model: "PPO", data: "RolloutDataModule", chosen: Collection[str] | None = None) -> None:
    """Refuse the keys that are set but would do nothing. `model` must be built.

    Args:
        chosen: The keys that the user set for this run, if not all count.
    """
    idle = [*_idle_updates(model, data), *_idle_replay(model, data), *_idle_network(model), *_idle_data(data)]
    idle += [*_idle_body(model), *_idle_critic(model, data)]
    if chosen is not None:  # either of the two may be a section
        idle = [found for found in idle if any(found[0].startswith(key) or key.startswith(found[0]) for key in chosen)]
    lines = [
        f"{key} does nothing {lack}. Change that, or set {key} to {_as_option(default)}." for key, default, lack in idle
    ]
    lines += () if data.reward_weight else _without_the_envs_reward(model, data)
    if lines:
        raise BadInput("\n".join(lines))


def check_info_keys(model: "PPO", data: "RolloutDataModule", is_last_epoch: bool) -> None:
    """Stop at a key that the envs spell otherwise. One that they have not given may be rare, until the run's end."""
    asked, given = data.env_maker.info_keys, data.history.info_keys
    needed = data.assembly.needed_keys if data.assembly else ()
    for key in (key for key in asked if key not in given):
        asker = _asker_of(key, model, needed)
        if near := misspelling_of(key, given - asked.keys()):
            raise BadInput(
                f"{asker} needs info[{key!r}], but data.env gives info[{near!r}]. Use one name for both. If they are "
                f"two things, have the env give info[{key!r}] from the start, even as 0."
            )
        if key in needed and is_last_epoch:
            raise BadInput(
                f"{asker} needs info[{key!r}], but data.env gave none in the whole run. Check the name. If the event "
                "is only rare, have the env give 0 at the other steps."
            )
        if data.history.episodes:
            outcome = "The run will fail if none does by its end." if key in needed else "Is its name right?"
            warn_once(f"No env has given info[{key!r}] so far. {outcome}")


def check_episodes_end(model: "PPO", data: "RolloutDataModule", is_last_epoch: bool) -> None:
    """Stop a feature that works on whole episodes, if the task seems to have none."""
    patience = ENDLESS_STEPS if is_last_epoch else DEFAULT_HORIZON
    if data.history.episodes or data.collector.roller.vector_steps < patience:
        return
    if (feature := needs_endings(model, data)) and not time_limit(data.open_envs()):
        raise BadInput(
            f"{feature} acts only on finished episodes, but none has ended in {data.collector.roller.vector_steps:,} "
            "steps of each env. Add gymnasium.wrappers.TimeLimit to data.wrappers, with the length of an episode."
        )


def needs_endings(model: "PPO", data: "RolloutDataModule") -> str | None:
    """Name a feature of this run that can act only once an episode has ended."""
    if model.signals.limits:
        return f"A limit on an episode's {' and '.join(model.signals.limits)}"
    return "data.replay" if data.replay is not None and not data.demonstrations else None


def _without_the_envs_reward(model: "PPO", data: "RolloutDataModule") -> Iterator[str]:
    is_extended = type(model).__module__ != "lit_ppo.module" or model.extra_losses.by_name or data.batch_sources
    if not (model.signals.by_name or is_extended):
        yield "data.reward_weight is 0, so there is nothing to learn from. Add a reward under model.signals."
    if data.replay is not None:
        yield "data.replay does nothing while data.reward_weight is 0, since it goes by the env's reward."


def _idle_updates(model: "PPO", data: "RolloutDataModule") -> Iterator[Idle]:
    if model.target_kl is not None and data.passes == 1:
        yield "model.target_kl", None, "while data.passes is 1, since it only saves later passes"
    if model.anneal_clip and model.schedules.entries["clip_range"].is_logged:
        yield "model.anneal_clip", False, "beside model.schedules.clip_range"


def _idle_replay(model: "PPO", data: "RolloutDataModule") -> Iterator[Idle]:
    overrides_loss = not type(model).loss.__module__.startswith("lit_ppo.")  # it may call `sil_loss` itself
    if data.replay is None and not (data.batch_sources or overrides_loss):
        lack = "without data.replay, which --config overlays/sil sets"
        yield from _changed("model.sil", model.sil, SILConfig(), lack)
        yield from ((f"model.schedules.{key}", None, lack) for key in model.schedules.entries if key.startswith("sil."))
    if data.replay is None:
        return
    if data.demonstrations and not data.replay.updates:
        yield "data.demonstrations", None, "while data.replay.updates is 0"
    # A run that is shorter than the default is a first try, and can be extended.
    if data.replay.min_size > max(data.total_steps, ReplayConfig.min_size) and not data.demonstrations:
        yield "data.replay", None, "while data.replay.min_size is above data.total_steps"


def _idle_network(model: "PPO") -> Iterator[Idle]:
    network, default = model.network, NetworkConfig()
    critic, of_critic = network.of_critic(), network.critic or {}
    for name in ("memory_size", "memory_layers"):
        is_inherited = critic.memory and name not in of_critic
        if getattr(network, name) != getattr(default, name) and not (network.memory or is_inherited):
            yield f"model.network.{name}", getattr(default, name), "without model.network.memory"
        if name in of_critic and not critic.memory:
            yield "model.network.critic", None, f"with its {name}, since the critic has no memory"

    heads = [head for policy in model.policy.actor_critics.values() for head in policy.heads.values()]
    if network.action_scale is not None and not any(isinstance(head.space, Box) for head in heads):
        yield "model.network.action_scale", None, "without a Box action"
    # A run's config holds the number that the default stood for, which was 0 in format 2.
    is_given = network.log_std_init not in (0, default.log_std_init, default.log_std_used(model.policy.spec))
    if is_given and not any("log_std_init" in arguments_of(type(head)) for head in heads):
        lack = "without a Box action whose model.network.head has a standard deviation"
        yield "model.network.log_std_init", default.log_std_init, lack


def _idle_body(model: "PPO") -> Iterator[Idle]:
    towers = [tower for policy in model.policy.actor_critics.values() for tower in policy.towers]
    for name in BODY_KEYS:
        default = getattr(NetworkConfig(), name)
        if getattr(model.network, name) != default and all(tower.body_ignores(name) for tower in towers):
            yield f"model.network.{name}", default, "with this model.network.body"
        if name in (model.network.critic or {}) and towers[-1].body_ignores(name):
            yield "model.network.critic", None, f"with its {name}, which the critic's body does not take"


def _idle_critic(model: "PPO", data: "RolloutDataModule") -> Iterator[Idle]:
    policies = model.policy.actor_critics.values()
    unused: dict[str, object] = {}  # the keys under `model`, with their defaults
    if all(has_own_loss(policy.value_head) for policy in policies):
        unused |= {"value_clip": None, "huber_delta": None}
    if not any(policy.has_critic for policy in policies):
        unused |= {"value_coef": 0.5, "normalize_values": True}
        if data.replay is not None:
            yield "data.replay", None, "without values to beat, and model.network.value_head is none"
    for key, default in unused.items():
        if key in model.schedules.entries:
            yield f"model.schedules.{key}", None, "with this model.network.value_head"
        elif getattr(model, key) != default:
            yield f"model.{key}", default, "with this model.network.value_head"


def _idle_data(data: "RolloutDataModule") -> Iterator[Idle]:
    maker = data.env_maker
    if maker.start_method and maker.vectorization != "async":
        yield "data.start_method", None, "unless data.vectorization is async"
    if data.rollout_source == "staggered":
        envs = data.open_envs()
        if abilities_of(envs).has_separate_envs:  # a simulator may make its counters only at its first reset
            yield "data.rollout_source", None, "unless data.env is a batch with an episode_length_buf"
    if not data.spec.teams:
        yield from _changed(
            "data.multi_agent", data.multi_agent, MultiAgentConfig(), "unless data.env has several agents"
        )
    elif data.multi_agent.fixed_order and data.multi_agent.method != "happo":
        yield "data.multi_agent.fixed_order", False, "unless data.multi_agent.method is happo"


def _changed(section: str, config: object, default: SILConfig | MultiAgentConfig, lack: str) -> Iterator[Idle]:
    for name in (field.name for field in fields(default)):
        if getattr(config, name) != getattr(default, name):
            yield f"{section}.{name}", getattr(default, name), lack


def _as_option(value: object) -> str:
    return "null" if value is None else str(value).lower()


def _asker_of(key: str, model: "PPO", needed: Collection[str]) -> str:
    if key == "cost" and model.hparams.get("lagrangian") is not None:
        return "model.lagrangian"
    if key not in needed:
        return "data.info_keys"
    asks = (
        type(plugin).__name__ for plugin in model.plugins.values() if key in plugin.info_keys or key in plugin.columns
    )
    return next(asks, "A plug-in")


def misspelling_of(key: str, others: Collection[str]) -> str | None:
    """Return the key that differs from this one by its case or a letter or two. `goal_1` is no slip for `goal_2`."""
    digits = [*filter(str.isdigit, key)]
    by_lower_case = {other.lower(): other for other in sorted(others) if [*filter(str.isdigit, other)] == digits}
    is_shuffled = (other for other in by_lower_case if sorted(other) == sorted(key.lower()))
    nearest = [*difflib.get_close_matches(key.lower(), by_lower_case, n=1, cutoff=NEAR), *is_shuffled]
    return by_lower_case[nearest[0]] if nearest else None
