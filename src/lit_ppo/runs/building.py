"""Building a policy from its spaces or from a checkpoint, and the agent and the referee that go with it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv

from lit_ppo.envs.inspection import spec_of
from lit_ppo.envs.spaces.layout import Layout, Spec, without
from lit_ppo.envs.spaces.padded_spaces import MOST_ITEMS, is_words, repadded
from lit_ppo.envs.wrapper_state import freeze, lacking
from lit_ppo.networks.config import NetworkConfig, PolicyConfig
from lit_ppo.networks.heads import check_head_is_used
from lit_ppo.networks.policy import EnvNotes, Policy, PolicySpec, Rules
from lit_ppo.rollout.agent import Agent
from lit_ppo.rollout.evaluation import Referee
from lit_ppo.runs.settings import MultiAgentConfig
from lit_ppo.seams import Plugin
from lit_ppo.support.errors import BadInput, count, suggestion
from lit_ppo.support.trees import differs, to_serializable
from lit_ppo.support.user_state import changed_attributes, restore_attributes


class Classes(NamedTuple):
    """The class paths that serve one kind of env. They are imported only when such an env is used."""

    policy: str
    agent: str
    referee: str
    spec: str | None = None  # None: the env's own `Spec` will do


ONE_AGENT = Classes(
    policy="lit_ppo.networks.actor_critic:ActorCritic",
    agent="lit_ppo.rollout.agent:Agent",
    referee="lit_ppo.rollout.evaluation:Referee",
)
# By the entry that marks such an env's observation. The first that is found counts.
FEATURES = {
    "@turn": Classes(
        policy="lit_ppo.features.games.policy:TurnPolicy",
        agent="lit_ppo.features.games.policy:Players",
        referee="lit_ppo.features.games.referee:GameReferee",
        spec="lit_ppo.features.agents.joint:MultiAgentSpec",
    ),
    "@agents": Classes(
        policy="lit_ppo.features.agents.policy:MultiAgentPolicy",
        agent="lit_ppo.features.agents.policy:Agents",
        referee="lit_ppo.features.agents.referee:TeamReferee",
        spec="lit_ppo.features.agents.joint:MultiAgentSpec",
    ),
}


# From an env's spaces to a policy, and from a policy to what uses it


def make_spec(
    env: Spec, config: MultiAgentConfig, critic_keys: Sequence[str], actor_keys: Sequence[str] = ()
) -> PolicySpec:
    """Return the spec that the policy is built from, given the env's."""
    path = _classes(env).spec
    observations = [env.observation] if path is None else resolve_name(path).observations(env)
    entries = {key for space in observations if isinstance(space, Dict) for key in space}
    for setting, keys in {"data.critic_keys": critic_keys, "data.actor_keys": actor_keys}.items():
        for key in set(keys) - entries:
            has = f"has {', '.join(sorted(entries))}" if entries else "is not a Dict"
            raise BadInput(f"{setting} names {key!r}, but the observation {has}.{suggestion(key, entries)}")
    if actor_keys:
        critic_keys = sorted(entries - set(actor_keys))
    return env.hiding(critic_keys) if path is None else resolve_name(path).from_config(env, config, critic_keys)


def build_policy(spec: PolicySpec, config: PolicyConfig) -> Policy:
    policy: Policy = resolve_name(_classes(spec.env_spec).policy)(spec, config)
    check_head_is_used(config.network, policy)
    policy.note_structure()
    return policy


def make_agent(policy: Policy, env: gym.Env | None = None) -> Agent:
    """Return an agent, and give `env`'s wrappers the state that they had in training."""
    notes = policy.env_notes
    if env is not None:
        check_wrappers(policy, freeze(env, notes.wrapper_states))
    elif notes.wrappers_needed:
        raise BadInput(
            f"This policy needs the state of the wrapper {' and '.join(notes.wrappers_needed)}. Wrap your env as in "
            "training, and pass it as env=, which gives it that state."
        )
    return resolve_name(_classes(policy.spec.env_spec).agent)(policy, env)


def make_referee(policy: Policy, rules: Rules | None = None, opponent: Policy | None = None) -> Referee:
    """Return the referee of this policy's episodes, which by default goes by the policy's own rules."""
    return resolve_name(_classes(policy.spec.env_spec).referee)(policy, rules or policy.rules, opponent)


def _classes(env: Spec) -> Classes:
    entries = env.observation.spaces if isinstance(env.observation, Dict) else {}
    return next((classes for mark, classes in FEATURES.items() if mark in entries), ONE_AGENT)


# A policy as plain data, in a checkpoint's entry `policy`


def policy_config(policy: Policy, with_hooks: bool = True) -> dict[str, Any]:
    """Return what `policy_from_config` needs, and list the parts that it could not rebuild."""
    plugins = {name: part for name, part in policy.named_modules() if isinstance(part, Plugin)}
    network = policy.config.network
    config = replace(policy.config, network=replace(network, log_std_init=network.log_std_used(policy.spec)))
    return {
        "spec": policy.spec.to_dict(),
        **to_serializable(config),
        **to_serializable(policy.env_notes),
        "rules": asdict(policy.rules),
        "attributes": {name: changed_attributes(plugin) for name, plugin in plugins.items()},
        "changed": [name for name in policy.changed_parts() if with_hooks or not name.startswith("the hooks")],
    }


def policy_from_config(saved: dict[str, Any]) -> Policy:
    with torch.random.fork_rng(devices=[]):  # so that initialising the weights does not move the caller's generator
        policy = build_policy(spec_from_dict(saved["spec"]), _config(saved))
    restore_plugins(policy, saved)
    return policy


def spec_from_dict(data: dict[str, Any]) -> PolicySpec:
    env = Spec.from_dict(data.get("joint", data))
    path = _classes(env).spec
    return env if path is None else resolve_name(path).from_dict(data)


def with_max_items(saved: dict[str, Any], max_items: int | None) -> dict[str, Any]:
    """Pad a checkpoint's spaces to another size. The built-in encoders' weights and statistics do not depend on it."""
    if max_items is None:
        return saved
    spec = _padded_to(spec_from_dict(saved["spec"]), count("data.max_items", max_items, high=MOST_ITEMS))
    return saved | {"spec": spec.to_dict()}


def restore_plugins(policy: Policy, saved: dict[str, Any]) -> None:
    """Give the heads, memories and env wrappers the state that they had on rank 0, since it may decide the actions."""
    restore_rules(policy, saved)
    policy.note_env(replace(policy.env_notes, wrapper_states=saved_wrapper_states(saved)))
    for name, part in policy.named_modules():
        if isinstance(part, Plugin):
            restore_attributes(part, saved["attributes"].get(name, {}))


def restore_rules(policy: Policy, saved: dict[str, Any]) -> None:
    """Restore how the policy acts and is scored, and what it has to be given."""
    policy.follow(Rules(**saved["rules"]))
    names = vars(EnvNotes()).keys() - {"wrapper_states"}  # a resume takes those from its own envs
    policy.note_env(replace(policy.env_notes, **{name: saved[name] for name in names}))


def saved_wrapper_states(saved: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: state.numpy(force=True) for name, state in saved["wrapper_states"].items()}


# Refusing a policy that is not the one that was trained, or an env that is not its own


def check_unchanged(checkpoint: dict[str, Any]) -> None:
    """Refuse to rebuild a policy that would not be the one that was trained."""
    if changed := checkpoint["policy"]["changed"]:
        name = checkpoint["model_class"]
        raise BadInput(
            f"The code that trained this checkpoint changed {changed[0]} in a way that a file cannot carry. Use "
            f"{name}.load_from_checkpoint(path).agent() with that code, or make the change under model.network."
        )


def check_changes_repeated(policy: Policy, changed: Sequence[str]) -> None:
    """Refuse to act with loaded weights if training changed a part of the policy and loading did not."""
    if missing := sorted({*changed} - {*policy.changed_parts()}):
        raise BadInput(
            f"The code that trained these weights changed {missing[0]}, but loading them did not. Make that change "
            "in your subclass's build, which runs for both."
        )


def check_fits(policy: Policy, saved: dict[str, Any]) -> None:
    """Refuse to resume from weights that were trained on other spaces or with another network."""
    if problem := describe_mismatch(policy, saved):
        raise BadInput(problem)
    if names := sorted({*saved["value_heads"]} ^ {*policy.config.value_heads}):
        raise BadInput(
            f"The value head for {names[0]!r}, of model.signals or model.lagrangian, cannot be turned on or off on "
            "resume, since it changes the critic."
        )


def describe_mismatch(policy: Policy, saved: dict[str, Any]) -> str | None:
    """Return the reason why the saved weights do not suit `policy`, if there is one."""
    if (spec := spec_from_dict(saved["spec"])) != policy.spec:
        if _padded_to(spec, 1) == _padded_to(policy.spec, 1):
            return "data.max_items cannot change on a resume. Start a new run from this checkpoint with --init_from."
        return _first_difference(spec, policy.spec)
    old = _settings(_config(saved), spec)
    new = _settings(policy.config, spec)
    changed = [f"model.{key} {old[key]}, not {new[key]}" for key in new if differs(old[key], new[key])]
    return f"The checkpoint has {'; '.join(changed)}." if changed else None


def check_wrappers(policy: Policy, env: gym.Env | VectorEnv) -> None:
    if names := lacking(policy.env_notes.wrappers_needed, env):
        raise BadInput(f"The policy was trained with the wrapper {names}, which this env lacks.")


def env_check(policy: Policy) -> Callable[[gym.Env | VectorEnv, int], None]:
    """Return a check for `EnvMaker.vector`, which refuses spaces other than those that the policy was trained on."""

    def check(env: gym.Env | VectorEnv, num_envs: int) -> None:
        spaces = spec_of(env)
        observation = Layout(spaces.observation, "obs").space
        if policy.env_notes.hides_text:
            observation = without(is_words, observation)
        found = policy.spec.for_env(spaces._replace(observation=observation))
        if found != policy.spec:
            raise BadInput(_first_difference(policy.spec, found))

    return check


def _first_difference(saved: PolicySpec, now: PolicySpec) -> str:
    before, after = saved.described(), now.described()
    name = next((name for name, part in before.items() if after.get(name) != part), "")
    source = "this run" if name.startswith("data.") else "data.env"
    text = f"The checkpoint was trained on {name} {before.get(name, saved)}, but {source} has"
    return " ".join(f"{text} {after.get(name) if name else now}.".split())


def _padded_to(spec: PolicySpec, max_items: int) -> PolicySpec:
    return spec.for_env(repadded(spec.env_spec, max_items))


def _config(saved: dict[str, Any]) -> PolicyConfig:
    """Read a checkpoint's settings. A key that is newer than the checkpoint takes its default."""
    flags = (saved[key] for key in ("normalize_observations", "normalize_values", "value_heads"))
    return PolicyConfig(NetworkConfig(**saved["network"]), *flags)


def _settings(config: PolicyConfig, spec: PolicySpec) -> dict[str, Any]:
    network = {f"network.{key}": value for key, value in to_serializable(config.network).items()}
    network["network.log_std_init"] = config.network.log_std_used(spec)
    return network | {key: getattr(config, key) for key in ("normalize_observations", "normalize_values")}
