"""Freezing some parts of a policy, and giving some their trained weights. Their statistics go with them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from torch import Tensor, nn

from lit_ppo.networks.actor_critic import ActorCritic, Tower
from lit_ppo.networks.encoders import OwnEncoder
from lit_ppo.networks.inputs import Inputs
from lit_ppo.networks.normalizers import ReturnNormalizer
from lit_ppo.networks.policy import Policy
from lit_ppo.support.errors import BadInput, suggestion
from lit_ppo.support.trees import is_under


def read_prefixes(given: Iterable[str] | str | None) -> list[str]:
    """Also take one prefix alone, one that ends in a dot, and the spelling that a checkpoint has."""
    prefixes = [given] if isinstance(given, str) else given or ()
    return [str(prefix).removeprefix("policy.").removesuffix(".") for prefix in prefixes]


def full_prefixes(key: str, policy: Policy, prefixes: Sequence[str]) -> list[str]:
    """Return the prefixes as the weights' names have them. `actor` means every team's, and `TEAM.actor` one team's."""
    paths = {part: name for name, part in policy.named_modules()}
    names = [name for name, _ in policy.named_parameters(remove_duplicate=False)]
    full = []
    for prefix in prefixes:
        meanings = [prefix]
        for team, networks in policy.actor_critics.items():
            if path := paths[networks]:
                meanings.append(path + prefix.removeprefix(team) if is_under(prefix, [team]) else f"{path}.{prefix}")
        if not (found := [meaning for meaning in meanings if any(is_under(name, [meaning]) for name in names)]):
            raise BadInput(f"{key}: no weight is under {prefix!r}.{_advice(policy, prefix)}")
        full += found
    return full


def weights_under(policy: Policy, prefixes: Sequence[str]) -> set[Tensor]:
    return {weight for name, weight in policy.named_parameters(remove_duplicate=False) if is_under(name, prefixes)}


def freeze(policy: Policy, prefixes: Sequence[str]) -> None:
    """Freeze the weights under these full prefixes, with their statistics."""
    weights = weights_under(policy, prefixes)
    for weight in weights:
        weight.requires_grad_(False)
    for networks in policy.actor_critics.values():
        networks.inputs.frozen = entries_that_feed(networks, weights)
        for normalizer in units_of(networks, weights):
            normalizer.is_frozen = True
        if weights and not any(weight.requires_grad for weight in networks.parameters()):
            whose = f" of {networks.team}" if networks.team else ""
            raise BadInput(f"model.freeze leaves no weight{whose} to train.")


def hold_running_statistics(policy: Policy, prefixes: Sequence[str]) -> None:
    """Put frozen layers such as BatchNorm in evaluation mode. Before a fit, Lightning would warn of that."""
    for name, layer in policy.named_modules() if prefixes else ():
        if is_under(name, prefixes) and next(layer.buffers(recurse=False), None) is not None:
            layer.training = False


def load_pretrained(policy: Policy, replaced: Set[Tensor] = frozenset()) -> None:
    """Have each encoder of the user's read its own weights, unless a checkpoint gives them, or is about to."""
    for encoder in policy.modules():
        if isinstance(encoder, OwnEncoder) and not encoder.has_weights:
            is_replaced = replaced and {*encoder.parameters()} <= replaced
            if not is_replaced:
                encoder.load_pretrained()
            encoder.has_weights = True


def load_parts(policy: Policy, prefixes: Sequence[str], state: dict[str, Any], inputs: Mapping[str, Inputs]) -> bool:
    """Load some parts from another policy's state. Return whether they read an entry that its `inputs` had too."""
    weights = weights_under(policy, prefixes)
    load_pretrained(policy, replaced=weights)
    parts = dict(policy.named_modules())
    names = {part: name for name, part in parts.items()}
    units = [names[unit] for networks in policy.actor_critics.values() for unit in units_of(networks, weights)]
    for prefix in [*prefixes, *units]:
        owner = prefix if prefix in parts else prefix.rpartition(".")[0]  # a prefix may be one weight's whole name
        entries = {name.removeprefix(f"{owner}."): entry for name, entry in state.items() if is_under(name, [prefix])}
        parts[owner].load_state_dict(entries, strict=False)
    teams = [(networks, inputs[team]) for team, networks in policy.actor_critics.items() if team in inputs]
    copied = [
        networks.inputs.copy_statistics(theirs, entries_that_feed(networks, weights)) for networks, theirs in teams
    ]
    return any(copied)


def entries_that_feed(networks: ActorCritic, weights: Set[Tensor]) -> set[str]:
    """Return the entries of the observation that reach one of these weights in an encoder, a memory or a body."""
    entries: set[str] = set()
    for tower in networks.towers:
        left = set(weights)
        for reader, names in _readers(tower, networks):
            if read := left & {*reader.parameters()}:
                entries.update(names)
                left -= read
    return entries


def units_of(networks: ActorCritic, weights: Set[Tensor]) -> list[ReturnNormalizer]:
    """Return the statistics that say what the value head's output means, if these are its weights."""
    if weights.isdisjoint(networks.value_head.parameters()):
        return []
    return [networks.value_normalizer, networks.reward_normalizer]


def _advice(policy: Policy, prefix: str) -> str:
    names = [name.split(".") for networks in policy.actor_critics.values() for name, _ in networks.named_parameters()]
    parts = dict.fromkeys(".".join(name[: max(prefix.count("."), 1) + 1]) for name in names)
    hint = "" if "." in prefix else suggestion(prefix, {name[0] for name in names})
    teams = f", for all teams or after one of {', '.join(policy.actor_critics)}" if policy.spec.teams else ""
    return f"{hint} The policy has {', '.join(parts)}{teams}."


def _readers(tower: Tower, networks: ActorCritic) -> Iterable[tuple[nn.Module, Iterable[str]]]:
    """Yield the tower's parts with the entries that each reads, the innermost first."""
    for encoder in tower.encoders:
        if isinstance(encoder, OwnEncoder):
            yield encoder, encoder.names or ["obs"]
        else:
            yield from ((part, [name]) for name, part in encoder.entries.items())
    has_weights = next(tower.parameters(), None) is not None
    yield tower if has_weights else networks, tower.entries  # in a linear policy, the heads read them
