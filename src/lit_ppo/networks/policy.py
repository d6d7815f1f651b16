"""Building the policy, for one agent or several, from its spaces or from a checkpoint's blueprint."""

from dataclasses import replace
from typing import Any

import torch

from lit_ppo.errors import BadInput
from lit_ppo.joint import is_joint
from lit_ppo.lineup import Lineup, mismatch, spec_from_plain
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.teams import Teams
from lit_ppo.plain import differs, plain
from lit_ppo.spaces import Layout, Spec

Policy = ActorCritic | Teams


def build_policy(
    spec: Spec | Lineup, network: NetworkConfig, normalize_observations: bool, normalize_values: bool, cost_critic: bool
) -> Policy:
    settings = (network, normalize_observations, normalize_values, cost_critic)
    return Teams(spec, *settings) if isinstance(spec, Lineup) else ActorCritic(spec, *settings)


def teams_of(policy: Policy) -> dict[str, ActorCritic]:
    """A single agent is one team, with no name."""
    return policy.teams if isinstance(policy, Teams) else {"": policy}


def spaces_of(policy: Policy, team: str = "") -> Spec:
    """Of one team's steps, or of those that the whole policy acts on."""
    if not isinstance(policy, Teams):
        return policy.spec
    return policy.spec.specs[team] if team else policy.spec.joint


def blueprint_of(policy: Policy) -> dict[str, Any]:
    """What `from_blueprint` needs, as plain data that names no code."""
    return {
        "spec": policy.spec.to_plain(),
        "network": plain(policy.network),
        "normalize_observations": policy.normalize_observations,
        "normalize_values": policy.normalize_values,
        "cost_critic": policy.cost_critic,
    }


def from_blueprint(blueprint: dict[str, Any]) -> Policy:
    spec, network = spec_from_plain(blueprint["spec"]), NetworkConfig(**blueprint["network"])
    with torch.random.fork_rng(devices=[]):  # saved weights replace these, so leave the caller's stream alone
        flags = (blueprint[key] for key in ("normalize_observations", "normalize_values", "cost_critic"))
        return build_policy(spec, network, *flags)


def check_fits(policy: Policy, blueprint: dict[str, Any]) -> None:
    """Refuse to resume from weights that were trained on other spaces or with another network."""
    if problem := misfit(policy, blueprint):
        raise BadInput(problem)
    if blueprint["cost_critic"] != policy.cost_critic:
        raise BadInput("model.lagrangian cannot be turned on or off on resume, since it changes the critic.")


def misfit(policy: Policy, blueprint: dict[str, Any]) -> str | None:
    """Why the blueprint's weights do not suit `policy`, if they do not."""
    if (spec := spec_from_plain(blueprint["spec"])) != policy.spec:
        return mismatch(spec, policy.spec)
    saved, own = _settings(blueprint), _settings(blueprint_of(policy))
    changed = [f"model.{key} {saved.get(key)}, not {own[key]}" for key in own if differs(saved.get(key), own[key])]
    return f"The checkpoint has {'; '.join(changed)}." if changed else None


def check_env_fits(policy: Policy, env: Spec) -> None:
    """Refuse an env whose spaces are not those that a loaded policy was trained on."""
    own, env = policy.spec, env._replace(observation=Layout(env.observation, "obs").space)
    found: Spec | Lineup = env
    if isinstance(own, Lineup):
        found = replace(own, joint=env) if is_joint(env) else env
    elif own.state is not None:
        found = env.hiding(list(own.state))
    if found != own:
        raise BadInput(mismatch(own, found))


def _settings(blueprint: dict[str, Any]) -> dict[str, Any]:
    network = {f"network.{key}": value for key, value in blueprint["network"].items()}
    return network | {key: blueprint[key] for key in ("normalize_observations", "normalize_values")}
