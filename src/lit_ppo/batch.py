"""What flows from the envs to the loss: `Step` -> `Segment` -> `Batch`.

Time comes first in every shape:

    T  steps in a rollout        B  streams: one for each env, and each of a team's agents
    L  steps in a chunk          M  chunks in a minibatch

L is `data.chunk_length`. Observations and actions are dicts of tensors by path (see `spaces.py`), in the env's
dtypes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Tree = TypeVar("Tree")


class Step(NamedTuple):
    """What a policy sees: [B] while acting, [T, B] in a segment, [L, M] in a batch."""

    obs: Tensors
    first: Tensor  # true at an episode's first step
    active: Tensor  # false at the filler step of a vector env that resets on the next step, and in padding
    action_mask: Tensor | None = None  # [..., choices], true where legal (see `masks.py`); None if there is no mask
    team: str = ""  # whose policy it is for, if there are several agents

    def mask_or_all(self, choices: int) -> Tensor:
        """Where the env gave no mask, every choice is legal."""
        return self.first.new_ones(*self.first.shape, choices) if self.action_mask is None else self.action_mask


class Segment(NamedTuple):
    """T steps of B envs, as the roller saw them. Index t holds an observation, its action, and what that earned."""

    step: Step
    action: Tensors  # as the policy returned it
    reward: Tensor
    cost: Tensor
    terminated: Tensor
    truncated: Tensor
    extras: Tensors  # by path: {"a": {"b": x}} is under "a/b"
    ended_obs: Tensors  # [K, ...]: the last observation of each episode that ended, in the order of `ended.nonzero()`
    start_memory: Any
    final_step: Step  # [B]: where the next segment starts
    final_memory: Any

    @property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated


class Batch(NamedTuple):
    """Steps with their targets: [T, B] for a whole rollout, [L, M] for a minibatch."""

    step: Step
    memory: Tensor | None  # in a rollout, from before each step; in a minibatch, [M, ...] from before each chunk
    action: Tensors  # as it was drawn, before rescaling and clipping
    log_prob: Tensor  # under the policy that acted
    value: Tensor  # the critic's output when the advantage was computed
    target: Tensor  # what the critic should output
    advantage: Tensor
    share: Tensor  # each step's weight in `mean`
    # Under a cost limit, the same three for the cost.
    cost_value: Tensor | None = None
    cost_target: Tensor | None = None
    cost_advantage: Tensor | None = None

    def mean(self, per_step: Tensor) -> Tensor:
        """The mean over the active steps of all ranks, once DDP has averaged over the ranks."""
        return (per_step * self.share).sum()


class ReplayBatch(NamedTuple):
    """[1, M] steps of past episodes."""

    step: Step
    memory: Tensor | None  # [M, ...], as it was when the step was played
    action: Tensors
    returns: Tensor  # what followed, discounted, in the critic's units
    weight: Tensor  # the importance weight
    set_priorities: Callable[[Tensor], None]  # for the next draw
    is_full: bool = True  # false while the replay holds less than a batch


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """What nested dicts hold, by path, apart from None."""
    flat: dict[str, Any] = {}
    for key, node in tree.items():
        if isinstance(node, dict):
            flat |= leaves(node, f"{prefix}{key}/")
        elif node is not None:
            flat[f"{prefix}{key}"] = node
    return flat


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree, kinds: Any = Tensor) -> Tree:
    """Apply `function` to every tensor in nested dicts, lists and tuples."""
    node: Any = tree
    if isinstance(node, kinds):
        node = function(node)
    elif isinstance(node, dict):
        node = {key: map_tensors(function, child, kinds) for key, child in node.items()}
    elif isinstance(node, tuple | list):
        node = getattr(node, "_make", type(node))([map_tensors(function, child, kinds) for child in node])
    return node


def as_tensors(tree: Tree, device: torch.device) -> Tree:
    """With every array and tensor as a tensor on `device`."""

    def place(array: Any) -> Tensor:
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        if device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()  # Apple's GPUs have no float64
        return tensor.to(device)

    return map_tensors(place, tree, (Tensor, np.ndarray))


def unstack(tree: Any) -> Iterable[Any]:
    """From dicts and named tuples of tensors, one of the same structure for each index of their first dimension."""
    if isinstance(tree, Tensor):
        return tree.unbind()
    if isinstance(tree, dict) and tree:
        return (dict(zip(tree, row, strict=True)) for row in zip(*map(unstack, tree.values()), strict=False))
    if hasattr(tree, "_make"):
        return map(tree._make, zip(*map(unstack, tree), strict=False))
    return repeat(tree)


def concat(trees: Sequence[Tree | None]) -> Tree:
    """Join trees of one structure along their tensors' first dimension. None is skipped."""
    nodes: list[Any] = [tree for tree in trees if tree is not None]
    head: Any = nodes[0] if nodes else None
    if len(nodes) <= 1:
        return head
    if isinstance(head, Step):
        nodes = _all_masked(nodes)
    if isinstance(head, Tensor):
        head = torch.cat(nodes)
    elif isinstance(head, dict):
        head = {key: concat([node[key] for node in nodes]) for key in head}
    elif isinstance(head, tuple):
        head = type(head)(*map(concat, zip(*nodes, strict=True)))
    return head


def _all_masked(steps: list[Step]) -> list[Step]:
    """An env may give a mask at only some steps."""
    choices = next((step.action_mask.shape[-1] for step in steps if step.action_mask is not None), None)
    return steps if choices is None else [step._replace(action_mask=step.mask_or_all(choices)) for step in steps]
