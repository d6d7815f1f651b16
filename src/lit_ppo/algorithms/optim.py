"""Building the optimisers that `model.optimizer` names."""

from collections.abc import Callable, Iterable
from inspect import signature
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import Choice, class_and_arguments
from lit_ppo.support.plugins import BUILT_IN, with_class_path

OptimizerChoice = str | dict | Callable[..., Any]


def make_optimizers(choice: OptimizerChoice, model: nn.Module, parts: Iterable[nn.Module], lr: float) -> Any:
    """Build the result of `configure_optimizers`, from an optimiser class or from a factory function.

    A class gets one parameter group. The weights of all `parts` but the first go last in it, which is the order of the
    optimiser state in existing checkpoints. A factory gets the list of named parameters, and `lr` if it takes that.
    """
    named: Choice = {"class_path": "Adam", **choice} if isinstance(choice, dict) else choice
    path = named["class_path"] if isinstance(named, dict) else named
    if str(path).lower() in BUILT_IN["optimizer"]:  # any other short name is torch's
        named = with_class_path("model.optimizer", named, "optimizer")
    factory, arguments = class_and_arguments("model.optimizer", named, "torch.optim")
    if "lr" in arguments:
        raise BadInput("model.optimizer takes no lr: set model.learning_rate.")
    cls = getattr(factory, "func", factory)  # look inside a `functools.partial`
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        return _from_factory(factory, list(model.named_parameters()), arguments, lr)
    if factory in (torch.optim.Adam, torch.optim.AdamW):
        can_fuse = not arguments.get("foreach") and all(weight.is_floating_point() for weight in model.parameters())
        arguments = {"eps": 1e-5, "fused": can_fuse} | arguments
    last = {weight for part in list(parts)[1:] for weight in part.parameters()}
    try:
        return factory([{"params": sorted(model.parameters(), key=last.__contains__)}], lr=lr, **arguments)
    except (TypeError, ValueError) as error:
        raise BadInput(f"model.optimizer cannot be built ({one_line(error)}).") from error


def _from_factory(factory: Callable[..., Any], named: list, arguments: dict[str, Any], lr: float) -> Any:
    try:
        arguments = arguments | ({"lr": lr} if "lr" in signature(factory).parameters else {})
        signature(factory).bind(named, **arguments)
    except (TypeError, ValueError) as error:
        raise BadInput(f"model.optimizer is not a torch optimiser or a factory of one ({one_line(error)}).") from error
    made = first = factory(named, **arguments)
    while isinstance(first, list | tuple | dict) and first:
        first = first.get("optimizer") if isinstance(first, dict) else first[0]
    if not isinstance(first, Optimizer):
        raise BadInput(f"model.optimizer gave a {type(made).__name__}, which holds no torch optimiser.")
    return made
