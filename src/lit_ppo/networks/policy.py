"""Building the policy, for one agent or several, from its spaces or from a checkpoint's blueprint."""

from typing import Any

import torch

from lit_ppo.errors import BadInput
from lit_ppo.lineup import Lineup, spec_from_plain
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.teams import Teams
from lit_ppo.plain import differs, plain
from lit_ppo.spaces import Spec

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
    """Refuse weights that were trained on other spaces or with another network."""
    if (spec := spec_from_plain(blueprint["spec"])) != policy.spec:
        raise BadInput(f"The checkpoint was trained on {spec}, but data.env has {policy.spec}.")
    if blueprint["cost_critic"] != policy.cost_critic:
        raise BadInput("model.lagrangian cannot be turned on or off on resume, since it changes the critic.")
    for key, value in blueprint_of(policy).items():
        if key != "spec" and differs(blueprint[key], value):
            raise BadInput(f"model.{key} cannot change on resume: the checkpoint has {blueprint[key]}, not {value}.")
