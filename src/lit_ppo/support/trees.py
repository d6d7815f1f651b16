"""Functions on trees: nested dicts, lists and tuples of tensors, or of a config's values."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import with_current_paths
from lit_ppo.support.moments import has_float64
from lit_ppo.types import Step

Tree = TypeVar("Tree")

LARGEST_ARRAY = 2**20  # in bytes. A larger one is a data set, of which each env should not hold its own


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


def index_tensors(tree: Tree, index: int | slice | Tensor | tuple[Tensor, ...] | None) -> Tree:
    """Replace every tensor with `tensor[index]`."""
    return map_tensors(lambda tensor: tensor[index], tree)


def row_of(tensor: Tensor, index: Tensor) -> Tensor:
    """Return `tensor[index]` for one index, without reading that on the host."""
    return tensor.index_select(0, index[None])[0]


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


def to_serializable(value: Any) -> Any:
    """Convert `value` to dicts, lists, tensors, numbers and strings.

    Numeric arrays become tensors, and classes and functions their dotted path. Anything else is kept only as a name.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else to_serializable(value.tolist())
    if isinstance(value, np.generic):
        return to_serializable(value.item())
    if isinstance(value, Mapping):
        return {key if type(key) is int else str(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [to_serializable(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: to_serializable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return f"<{type(value).__name__}>"


def differs(a: Any, b: Any) -> bool:
    """Return `a != b` for config values, except that NaN equals itself, and a class's old path its new one."""
    return a != b and with_current_paths(repr(a)) != with_current_paths(repr(b))


def own_copy(value: Any) -> Any:
    """Copy dicts, lists, sets and small arrays at any depth. Any other object, such as a connection, stays shared."""
    if isinstance(value, dict):
        copied = copy(value)
        for key, item in value.items():
            if (item_copy := own_copy(item)) is not item:  # a dict's subclass may be read-only
                copied[key] = item_copy
        return copied
    if type(value) in (list, tuple, set):
        return type(value)(map(own_copy, value))
    if type(value) is np.ndarray and value.nbytes <= LARGEST_ARRAY:
        return value.copy()
    if type(value) is Tensor and value.nbytes <= LARGEST_ARRAY and not (value.requires_grad or value.is_shared()):
        return value.clone()
    return value


def is_under(key: str, parents: Iterable[str]) -> bool:
    """Return whether the dotted key is one of `parents`, is inside one, or appends to one."""
    return any(f"{key.removesuffix('+')}.".startswith(f"{parent}.") for parent in parents)
