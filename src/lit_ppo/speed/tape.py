"""Taping the torch calls that a function makes, to make them again without the Python between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

ABOUT_SHAPES = {"__get__", "__len__", "dim", "size", "numel"}  # these give the same every time
RESHAPES = {"float", "long", "reshape", "view", "flatten"}
SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique"}

ARRAYS, BRANCHES = (np.ndarray, Tensor), (dict, tuple, list)

Uses = list[tuple[Any, Any]]  # where a tensor is needed: a list or a dict, and its index or key there


class Call(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    uses: Uses | tuple[Uses, ...]  # of its result, or of each of them
    result: Any  # when it was taped


class Tape(TorchFunctionMode):
    """What `function(inputs)` asks of torch.

    Attributes:
        is_faithful: False if Python looked at a tensor's values, and so might take another turn the next time.
        inputs: The uses of each input.
        outputs: The result, with lists for tuples, where `play` writes the next one.
    """

    def __init__(self, function: Callable[..., Any], inputs: list[Tensor]) -> None:
        super().__init__()
        self.is_faithful = True
        self.calls: list[Call] = []
        self._uses: dict[Tensor, Uses] = {}  # weights are not among them, and stay where they are needed
        self.inputs = [self._track(tensor) for tensor in inputs]
        with self:
            result = function(inputs)
        self.outputs = self._with_places(result)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        if name in SHAPED_BY_VALUES or (name == "__getitem__" and arrays_in(args[1:])):
            self.is_faithful = False
        elif name in RESHAPES and (result.shape, result.dtype) == (args[0].shape, args[0].dtype):
            return args[0]  # nothing to do
        elif name != "numpy" and arrays_in([result]):
            arguments = self._with_places(args), self._with_places(kwargs or {})
            uses = self._track(result) if isinstance(result, Tensor) else tuple(map(self._track, result))
            self.calls.append(Call(function, *arguments, uses, result))
        elif name not in ABOUT_SHAPES:
            self.is_faithful = False
        return result

    def play(self, inputs: list[Any]) -> Any:
        """The result for other inputs of the same shapes. The next call overwrites it."""
        for tensor, uses in zip(inputs, self.inputs, strict=True):
            for container, key in uses:
                container[key] = tensor
        for function, args, kwargs, given_to, _ in self.calls:
            result = function(*args, **kwargs)
            if isinstance(given_to, list):
                for container, key in given_to:
                    container[key] = result
            else:
                for tensor, uses in zip(result, given_to, strict=True):
                    for container, key in uses:
                        container[key] = tensor
        return self.outputs

    def _track(self, tensor: Any) -> Uses:
        self._uses[tensor] = []
        return self._uses[tensor]

    def _with_places(self, tree: Any) -> Any:
        """A copy that `play` can write into: tuples become lists."""
        copy: Any = dict(tree) if isinstance(tree, dict) else list(tree)
        for key, node in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(node, Tensor):
                self._uses.get(node, []).append((copy, key))
            elif arrays_in([node]):
                copy[key] = self._with_places(node)
        return copy


def arrays_in(nodes: Any) -> list[Any]:
    """The tensors and arrays in nested dicts, lists and tuples."""
    found = []
    for node in nodes:
        if isinstance(node, ARRAYS):
            found.append(node)
        elif isinstance(node, BRANCHES):
            found += arrays_in(node.values() if isinstance(node, dict) else node)
    return found
