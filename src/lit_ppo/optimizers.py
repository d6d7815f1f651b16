"""Building the optimiser that `model.optimizer` names."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from lit_ppo.errors import BadInput, one_line
from lit_ppo.imports import class_and_arguments

OptimizerChoice = str | dict | type[Optimizer]


def make_optimizer(choice: OptimizerChoice, parameters: Iterable[nn.Parameter] | list[dict]) -> Optimizer:
    """From a class or a partial, a class path, or {"class_path": ..., "init_args": {...}}."""
    named = {"class_path": "Adam", **choice} if isinstance(choice, dict) else choice
    factory, arguments = class_and_arguments("model.optimizer", named, "torch.optim")
    if "lr" in arguments:
        raise BadInput("model.optimizer takes no lr: set model.learning_rate.")
    if not (callable(choice) or (isinstance(factory, type) and issubclass(factory, Optimizer))):
        raise BadInput(f"model.optimizer: {choice!r} is not a torch optimiser.")
    if factory in (torch.optim.Adam, torch.optim.AdamW):
        arguments = {"eps": 1e-5, "fused": not arguments.get("foreach")} | arguments
    try:
        return factory(parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise BadInput(f"model.optimizer cannot be built ({one_line(error)}).") from error


def groups_by_team(model: nn.Module, teams: Iterable[nn.Module]) -> list[dict]:
    """A team that sits out a step has no gradient, so the optimiser leaves it and its momentum alone. Weights that a
    subclass adds go with the first team."""
    others = [list(team.parameters()) for team in teams][1:]
    taken = {weight for weights in others for weight in weights}
    return [
        {"params": weights} for weights in ([weight for weight in model.parameters() if weight not in taken], *others)
    ]
