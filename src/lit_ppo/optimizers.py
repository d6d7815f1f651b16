"""Building the optimiser that `model.optimizer` names."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lit_ppo.errors import BadInput, one_line
from lit_ppo.imports import resolve

OptimizerChoice = str | dict | type[Optimizer]


def make_optimizer(choice: OptimizerChoice, parameters: Iterable[nn.Parameter]) -> Optimizer:
    """From a class or a partial, a class path, or {"class_path": ..., "init_args": {...}}."""
    factory: Any = choice
    arguments: dict[str, Any] = {}
    if isinstance(choice, dict):
        arguments = dict(choice)
        factory = arguments.pop("class_path", "torch.optim.Adam")
        if not isinstance(init_args := arguments.pop("init_args", None) or {}, dict):
            raise BadInput(f"model.optimizer.init_args must be a mapping, not {init_args!r}.")
        arguments |= init_args
    if "lr" in arguments:
        raise BadInput("model.optimizer takes no lr: set model.learning_rate.")
    if isinstance(factory, str):
        factory = resolve("model.optimizer", factory if "." in factory else f"torch.optim.{factory}")
        if not (isinstance(factory, type) and issubclass(factory, Optimizer)):
            raise BadInput(f"model.optimizer: {choice!r} is not a torch optimiser.")
    if factory in (torch.optim.Adam, torch.optim.AdamW):
        arguments = {"eps": 1e-5, "fused": not arguments.get("foreach")} | arguments
    try:
        return factory(parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise BadInput(f"model.optimizer cannot be built ({one_line(error)}).") from error
