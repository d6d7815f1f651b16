"""Building the policy, for one agent or several, from its spaces or from a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from lit_ppo.envs.adapter import spec_of
from lit_ppo.envs.spaces.layout import Layout, Spec, without
from lit_ppo.envs.spaces.padded_spaces import MOST_ITEMS, padded_space, unpadded_space
from lit_ppo.envs.spaces.words import is_words
from lit_ppo.envs.wrapper_state import freeze, lacking
from lit_ppo.features.agents.agent import Agents
from lit_ppo.features.agents.joint import is_joint
from lit_ppo.features.agents.policy import MultiAgentPolicy
from lit_ppo.features.agents.spec import MultiAgentSpec, describe_spec_mismatch, spec_from_dict
from lit_ppo.features.games.agent import Players
from lit_ppo.features.games.policy import TurnPolicy
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.config import NetworkConfig, PolicyConfig
from lit_ppo.networks.heads import check_head_is_used
from lit_ppo.networks.policy import Policy
from lit_ppo.networks.rules import Rules
from lit_ppo.rollout.agent import Agent
from lit_ppo.seams import Plugin
from lit_ppo.support.errors import BadInput, count
from lit_ppo.support.plugin_state import changed_attributes, restore_attributes
from lit_ppo.support.serialization import differs, to_serializable

# What a policy has learnt of its env.
OF_THE_ENV = ("longest_episode", "wrappers_needed", "is_mask_optional", "hides_text", "mask_source")
ACTING_METHODS = ("act", "forward", "noise", "sample", "greedy", "to_env", "remember", "step")


def build_policy(spec: Spec | MultiAgentSpec, config: PolicyConfig) -> Policy:
    if isinstance(spec, MultiAgentSpec):
        policy: Policy = (TurnPolicy if spec.is_turn_based else MultiAgentPolicy)(spec, config)
    else:
        policy = ActorCritic(spec, config)
    check_head_is_used(config.network, policy)
    policy.as_built = _structure(policy)
    return policy


def make_agent(policy: Policy, env: Any = None) -> Agent:
    """Return an agent, and give `env`'s wrappers the state that they had in training."""
    if env is not None:
        check_wrappers(policy, freeze(env, policy.env_notes.wrapper_states))
    elif policy.env_notes.wrappers_needed:
        raise BadInput(
            f"This policy needs the state of the wrapper {' and '.join(policy.env_notes.wrappers_needed)}. Wrap your env as in "
            "training, and pass it as env=, which gives it that state."
        )
    if isinstance(policy, TurnPolicy):
        return Players(policy)
    return Agents(policy) if isinstance(policy, MultiAgentPolicy) else Agent(policy, env)


def check_wrappers(policy: Policy, env: Any) -> None:
    if names := lacking(policy.env_notes.wrappers_needed, env):
        raise BadInput(f"The policy was trained with the wrapper {names}, which this env lacks.")


def policy_config(policy: Policy, with_hooks: bool = True) -> dict[str, Any]:
    """Return what `policy_from_config` needs as plain data, and list the parts that it could not rebuild."""
    built, now = getattr(policy, "as_built", {}), _structure(policy)
    changed = [name for name in built | now if built.get(name) != now.get(name) or now[name] == "replaced"]
    changed = [name for name in changed if with_hooks or not name.startswith("the hooks")]
    plugins = {name: changed_attributes(part) for name, part in policy.named_modules() if isinstance(part, Plugin)}
    saved = {"spec": policy.spec.to_dict(), **to_serializable(policy.config), "changed": changed, "attributes": plugins}
    saved |= {"wrapper_states": to_serializable(policy.env_notes.wrapper_states), "rules": asdict(policy.rules)}
    return saved | {name: getattr(policy.env_notes, name) for name in OF_THE_ENV}


def policy_from_config(saved: dict[str, Any]) -> Policy:
    with torch.random.fork_rng(devices=[]):  # so that initialising the weights does not move the caller's generator
        policy = build_policy(spec_from_dict(saved["spec"]), _config(saved))
    restore_plugins(policy, saved)
    return policy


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
    policy.note_env(replace(policy.env_notes, **{name: saved[name] for name in OF_THE_ENV}))


def saved_wrapper_states(saved: dict[str, Any]) -> dict[str, Any]:
    return {name: state.numpy(force=True) for name, state in saved.get("wrapper_states", {}).items()}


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
    if changed and (missing := sorted({*changed} - {*policy_config(policy)["changed"]})):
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
        return describe_spec_mismatch(spec, policy.spec)
    old, own = _settings(_config(saved)), _settings(policy.config)
    changed = [f"model.{key} {old[key]}, not {own[key]}" for key in own if differs(old[key], own[key])]
    return f"The checkpoint has {'; '.join(changed)}." if changed else None


def env_check(policy: Policy) -> Callable[[Any, int], None]:
    """Return a check for `EnvMaker.vector`."""
    return lambda env, _: check_env_fits(policy, spec_of(env))


def check_env_fits(policy: Policy, env: Spec) -> None:
    """Refuse an env whose spaces are not those that a loaded policy was trained on."""
    observation = Layout(env.observation, "obs").space
    own, env = (
        policy.spec,
        env._replace(observation=without(is_words, observation) if policy.env_notes.hides_text else observation),
    )
    found: Spec | MultiAgentSpec = env
    if isinstance(own, MultiAgentSpec):
        found = replace(own, joint=env) if is_joint(env) else env
    elif own.state is not None:
        found = env.hiding(list(own.state))
    if found != own:
        raise BadInput(describe_spec_mismatch(own, found))


def _padded_to(spec: Any, max_items: int) -> Any:
    if isinstance(spec, MultiAgentSpec):
        return replace(spec, joint=_padded_to(spec.joint, max_items))
    observation, state = (padded_space(unpadded_space(own), max_items) for own in (spec.observation, spec.state))
    return spec._replace(observation=observation, state=state)


def _config(saved: dict[str, Any]) -> PolicyConfig:
    """Read a checkpoint's settings. A key that is newer than the checkpoint takes its default."""
    flags = (saved[key] for key in ("normalize_observations", "normalize_values", "value_heads"))
    return PolicyConfig(NetworkConfig(**saved["network"]), *flags)


def _settings(config: PolicyConfig) -> dict[str, Any]:
    network = {f"network.{key}": value for key, value in to_serializable(config.network).items()}
    return network | {key: getattr(config, key) for key in ("normalize_observations", "normalize_values")}


def _structure(policy: Policy) -> dict[str, str]:
    """Describe each part by its class, sizes and hooks, so that later changes to the policy can be noticed.

    A critic does not act, so only the shapes of its weights are described.
    """
    parts = dict(policy.named_modules(prefix="policy"))
    parts |= {f"the head of {name}": head for own in policy.actor_critics.values() for name, head in own.heads.items()}
    structure = {}
    for name, part in parts.items():
        if not {"critic", "value_head"} & set(name.split(".")):
            structure[name] = "replaced" if _has_replaced_method(part) else f"{type(part)} {part.extra_repr()}"
            structure[f"the hooks of {name}"] = str(len(part._forward_pre_hooks) + len(part._forward_hooks))
        else:
            structure |= {key: str(weight.shape) for key, weight in part.named_parameters(name, recurse=False)}
    return structure


def _has_replaced_method(part: nn.Module) -> bool:
    """Return whether a method that acting uses was monkey-patched, on the instance or on a class of lit_ppo."""
    methods = {name: getattr(type(part), name) for name in ACTING_METHODS if hasattr(type(part), name)}
    modules = [method.__globals__["__name__"] for method in methods.values() if hasattr(method, "__globals__")]
    is_foreign = any(not module.startswith(("lit_ppo.", "torch.")) for module in modules)
    return bool(methods.keys() & vars(part)) or (is_foreign and type(part).__module__.startswith("lit_ppo."))
