"""Playing a tape in NumPy, whose calls on small arrays take a third as long as torch's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from lit_ppo.speed.tape import Call, Tape, arrays_in

SMALL = 2**14  # numbers in a tensor. From here up, torch's arithmetic makes up for its slower calls


def _tanh_layers(x: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        x = np.tanh(x.dot(weight.T) + bias)
    return x


# By torch's names, for the arguments that a feed-forward policy gives them.
BY_ELEMENT: dict[str, Callable[..., Any]] = {
    "tanh": np.tanh,
    "relu": lambda x, inplace: np.maximum(x, 0),
    "exp": np.exp,
    "add": np.add,
    "sub": np.subtract,
    "div": np.divide,
    "addcmul": lambda x, y, z: x + y * z,
    "clamp_": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
OTHERS: dict[str, Callable[..., Any]] = {
    "linear": lambda x, weight, bias: x.dot(weight.T) + bias,
    "tanh_layers": _tanh_layers,
    "where": np.where,
    "argmax": np.ndarray.argmax,
    "float": lambda x: x.astype(np.float32),
    "reshape": np.ndarray.reshape,
    "view": np.ndarray.reshape,
    "__getitem__": np.ndarray.__getitem__,
    "cat": lambda parts, dim: np.concatenate(parts, dim),
}
KEYWORDS = {"relu": ["inplace"], "cat": ["dim"]}


def can_play(tape: Tape) -> bool:
    for call in tape.calls:
        name, tensors = call.function.__name__, arrays_in([call.result, call.args])
        if name not in BY_ELEMENT | OTHERS or list(call.kwargs) != KEYWORDS.get(name, []):
            return False
        if any(arg is None for arg in call.args):  # no bias, or no bound
            return False
        if call.result.numel() >= SMALL or any(tensor.numel() > SMALL for tensor in tensors):
            return False
    return True


def convert(tape: Tape) -> None:
    """From now on it plays arrays, with the weights as they are now."""
    for index, call in enumerate(tape.calls):
        name, args = call.function.__name__, call.args
        _to_arrays(args)
        # Broadcasting takes longer than the arithmetic, so the constants get the result's shape once.
        for place in range(len(args)) if name in BY_ELEMENT else [2] if name == "linear" else []:
            args[place] = np.broadcast_to(args[place], call.result.shape).astype(call.result.numpy().dtype, order="C")
        if name == "linear":
            args[1] = np.asfortranarray(args[1])
        tape.calls[index] = Call(BY_ELEMENT.get(name) or OTHERS[name], *call[1:])


def _to_arrays(args: list[Any]) -> None:
    """In place, since the tape writes into these lists."""
    for index, node in enumerate(args):
        if isinstance(node, Tensor):
            args[index] = node.numpy(force=True)
        elif isinstance(node, list):
            _to_arrays(node)
