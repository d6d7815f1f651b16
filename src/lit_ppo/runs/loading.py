"""A trained policy on its own, with no env, Trainer or config."""

from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.agent import Agent
from lit_ppo.runs.building import check_unchanged, make_agent, policy_from_config, with_max_items
from lit_ppo.runs.storage.checkpoints import entries_under, read_checkpoint, resize_buffers
from lit_ppo.runs.storage.trust import check_trusted
from lit_ppo.support.errors import check_not_blanked, reading


def load_agent(
    path: str | PathLike[str], trust: bool = False, env: gym.Env | None = None, max_items: int | None = None
) -> Agent:
    """Load a checkpoint's policy onto the CPU.

    Args:
        path: The checkpoint, or a folder from `export --format hub`.
        trust: Allow code that the checkpoint holds or names to run. Without it, such a checkpoint is refused.
        env: The wrapped env that the agent will act in. Wrappers such as `NormalizeObservation` get the state that
            they had in training, and keep it, and its `action_masks()` gives the agent its masks.
        max_items: The largest number of items in a Sequence, or of nodes in a Graph. By default `data.max_items`.
    """
    return make_agent(load_policy(Path(path), trust, max_items, with_own_files=False)[0], env)


def load_policy(
    path: Path, trust: bool = False, max_items: int | None = None, with_own_files: bool = True
) -> tuple[Policy, dict[str, Any]]:
    """Return the frozen policy, and the checkpoint without its training state."""
    checkpoint = read_checkpoint(path, trust, policy_only=True)
    with reading(path):
        check_unchanged(checkpoint)
        check_network(path, checkpoint["policy"]["network"], trust, with_own_files)
        policy = policy_from_config(with_max_items(checkpoint["policy"], max_items))
        resize_buffers(policy, checkpoint, prefix="policy")
        policy.load_state_dict(entries_under("policy.", checkpoint, policy))
    return policy.eval().requires_grad_(False), checkpoint


def check_network(path: Path, network: dict[str, Any], trust: bool, with_own_files: bool = True) -> None:
    """Refuse to build these keys of `model.network`, which come from the file or folder at `path`."""
    if not trust:
        check_trusted(path, {"model.network": network}, with_own_files)
    check_not_blanked(path, {"model.network": network}, advice="Put it back in config.json.")
