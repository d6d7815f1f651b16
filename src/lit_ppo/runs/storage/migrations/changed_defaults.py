"""The defaults that format 3 changed, and giving an older run its own back."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.runs.base import BaseModule

log = logging.getLogger(__name__)

CHANGED: dict[str, tuple[Any, Any]] = {  # the default then, and now
    "data.num_envs": (8, 16),
    "data.passes": (10, 4),
    "data.num_minibatches": (4, "auto"),
    "data.gamma": (0.99, 0.995),
    "data.gae_lambda": (0.95, 0.9),
    "model.learning_rate": (1e-3, 1.5e-3),
    "model.network.hidden_sizes": ([64, 64], [128, 128]),
    "model.network.activation": ("tanh", "silu"),
    "model.network.layer_norm": (False, True),
    "model.network.log_std_init": (0.0, "auto"),
}
CHANGED_NETWORK_KEYS = [key.rpartition(".")[2] for key in CHANGED if key.startswith("model.network.")]


def old_defaults_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that have their old default in this config, with it."""
    return {key: then for key, (then, _) in CHANGED.items() if _find(config, key) == then}


def old_defaults_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that the run's classes had, even if its config has no such keys. A newer run has none."""
    if not checkpoint.get("old_defaults"):
        return {}
    sections = {"model": checkpoint.get("hyper_parameters"), "data": checkpoint.get("datamodule_hyper_parameters")}
    return old_defaults_in(sections)


def put_back(old: Mapping[str, Any], model: "BaseModule", data: "RolloutDataModule | None") -> list[str]:
    """Replace the present defaults by the `old` ones, for code that never named these keys. Return the changed keys."""
    changed = []
    for key, then in old.items():
        section, _, name = key.rpartition(".")
        now = CHANGED[key][1]
        if section == "model.network" and getattr(model.network, name) == now:
            model.network = model.hparams["network"] = replace(model.network, **{name: then})
            changed.append(key)
        elif (owner := {"model": model, "data": data}.get(section)) is not None:
            present = owner.received_arguments[name] if now == "auto" else getattr(owner, name)
            if present == now and getattr(owner, name) != then:
                setattr(owner, name, then)
                owner.hparams[name] = then
                changed.append(key)
    if changed:
        log.info(f"The run keeps the defaults that it began with, for {', '.join(changed)}.")
    return changed


def _find(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree
