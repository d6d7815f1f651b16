"""Frozen copies of a policy, to play against."""

from copy import deepcopy
from typing import Any

from torch import Tensor

from lit_ppo.networks.policy import Policy
from lit_ppo.seams import Plugin
from lit_ppo.support.plugin_state import packed_attributes, restore_attributes
from lit_ppo.support.trees import map_tensors


def save_policy(policy: Policy) -> dict[str, Any]:
    """Return a copy of the policy's weights, and of the attributes of its heads and memories."""
    attributes = {name: packed_attributes(part) for name, part in policy.named_modules() if isinstance(part, Plugin)}
    return {"weights": map_tensors(Tensor.cpu, deepcopy(dict(policy.state_dict()))), "attributes": attributes}


def frozen_copy(policy: Policy, saved: dict[str, Any] | None = None) -> Policy:
    """Return a copy of the policy as it is now, or as it was when it was `saved`."""
    copy = deepcopy(policy).eval().requires_grad_(False)
    if saved is not None:
        copy.load_state_dict(saved["weights"])
        for name, part in copy.named_modules():
            if isinstance(part, Plugin):
                restore_attributes(part, saved["attributes"].get(name, {}), copy.device)
    return copy
