"""Functions on trees of tensors: nested dicts, lists and tuples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import has_float64
from lit_ppo.types import Step

Tree = TypeVar("Tree")


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one dict by path, leaving out None."""
    flat: dict[str, Any] = {}
    for key, node in tree.items():
        found = leaves(node, f"{prefix}{key}/") if isinstance(node, dict) else {f"{prefix}{key}": node}
        for path, leaf in found.items():
            if path in flat:
                raise BadInput(f"{path!r} clashes with another entry that has the same path.")
            if leaf is not None:
                flat[path] = leaf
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


def tensors_in(tree: Any) -> list[Tensor]:
    """List the tensors of a tree, in the order in which `map_tensors` visits them."""
    found: list[Tensor] = []
    map_tensors(found.append, tree)  # type: ignore[arg-type]
    return found


def tensors_like(form: Any, tree: Any) -> list[Tensor]:
    """List the tensors of a tree in the order of `form`, which has the same structure. Dicts are matched by key."""
    if isinstance(form, dict | tuple | list):
        keys = form if isinstance(form, dict) else range(len(form))
        return [part for key in keys for part in tensors_like(form[key], tree[key])]
    return [tree] if isinstance(form, Tensor) else []


def as_tensors(tree: Tree, device: torch.device) -> Tree:
    """Turn every array and tensor into a tensor on `device`."""

    def place(array: Tensor | np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        if tensor.dtype == torch.float64 and not has_float64(device):
            tensor = tensor.float()
        return tensor.to(device)

    return map_tensors(place, tree, (Tensor, np.ndarray))


def rows_where(condition: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    """Act like `torch.where`, with a condition that has only the leading dimensions."""
    return torch.where(condition.view(*condition.shape, *[1] * (chosen.dim() - condition.dim())), chosen, other)


def unstack(tree: Any) -> Iterable[Any]:
    """Split dicts and named tuples of tensors along their first dimension, keeping their structure."""
    if isinstance(tree, Tensor):
        return tree.unbind()
    if isinstance(tree, dict) and tree:
        return (dict(zip(tree, row, strict=True)) for row in zip(*map(unstack, tree.values()), strict=False))
    if hasattr(tree, "_make"):
        return map(tree._make, zip(*map(unstack, tree), strict=False))
    return repeat(tree)


def concat(trees: Sequence[Any]) -> Any:
    """Join trees of one structure along their tensors' first dimension. None is skipped."""
    nodes = [tree for tree in trees if tree is not None]
    if len(nodes) <= 1:
        return nodes[0] if nodes else None
    if isinstance(first := nodes[0], Tensor):
        return torch.cat(nodes)
    if isinstance(first, dict):
        return {key: concat([node[key] for node in nodes]) for key in first}
    if isinstance(first, Step):  # an env may give a mask at only some steps
        choices = max(0 if step.action_mask is None else step.action_mask.shape[-1] for step in nodes)
        nodes = [step.with_mask(choices) for step in nodes]
    return type(first)(*map(concat, zip(*nodes, strict=True))) if isinstance(first, tuple) else first
