"""A trained policy on its own, with no env, Trainer or config."""

from os import PathLike
from pathlib import Path
from typing import Any

from lit_ppo.core.plugins import BUILT_IN
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.agent import Agent
from lit_ppo.runtime.building import check_unchanged, make_agent, policy_from_config, with_max_items
from lit_ppo.runtime.storage.checkpoints import entries_under, read_checkpoint
from lit_ppo.runtime.storage.damage import reading
from lit_ppo.support.errors import BadInput


def load_agent(path: str | PathLike[str], trust: bool = False, env: Any = None, max_items: int | None = None) -> Agent:
    """Load a checkpoint's policy onto the CPU.

    Args:
        path: The checkpoint, or a folder from `export --format hub`.
        trust: Allow code that the checkpoint holds or names to run. Without it, such a checkpoint is refused.
        env: The wrapped env that the agent will act in. Wrappers such as `NormalizeObservation` get the state that
            they had in training, and keep it.
        max_items: The largest number of items in a Sequence, or of nodes in a Graph. By default `data.max_items`.
    """
    return make_agent(load_policy(Path(path), imports=trust, unpickles=trust, max_items=max_items)[0], env)


def load_policy(
    path: Path, imports: bool, unpickles: bool = False, max_items: int | None = None
) -> tuple[Policy, dict[str, Any]]:
    """Return the frozen policy, and the checkpoint without its training state.

    `imports` allows importing the custom classes that it names, and `unpickles` allows running code that it holds.
    """
    checkpoint = read_checkpoint(path, unpickles, policy_only=True)
    with reading(path):
        check_unchanged(checkpoint)
        for key, name in custom_parts(checkpoint["policy"]["network"]).items():
            if not imports:
                raise BadInput(
                    f"{path} has the custom {key} {name}, and importing that runs its code. If you trust the file, "
                    "load_agent(path, trust=True) opens it."
                )
        policy = policy_from_config(with_max_items(checkpoint["policy"], max_items))
        policy.load_state_dict(entries_under("policy.", checkpoint, policy))
    return policy.eval().requires_grad_(False), checkpoint


def custom_parts(network: dict[str, Any]) -> dict[str, str]:
    """Return the class path of each part of `model.network` that is not built in."""
    built_in = {"encoder": BUILT_IN["encoder"], "head": BUILT_IN["ActionHead"], "memory": BUILT_IN["Memory"]}
    choices = {key: network[key] for key in built_in if network.get(key)}
    paths = {key: str(own.get("class_path") if isinstance(own, dict) else own) for key, own in choices.items()}
    of_critic = custom_parts(network["critic"]) if network.get("critic") else {}
    return of_critic | {key: path for key, path in paths.items() if path.lower() not in built_in[key]}
