"""`model.extra_losses`: the user's own terms, added to PPO's loss without editing it."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from inspect import isclass, signature
from typing import Any

from torch import Tensor, nn

from lit_ppo.batch import Batch
from lit_ppo.errors import BadInput, one_line
from lit_ppo.imports import Choice, class_and_arguments

TAKEN = ("policy", "value", "cost_value", "entropy", "total", "sil")


class ExtraLosses(nn.Module):
    """Each term is called as `term(batch, output, policy)`, and gives a loss for each step, [L, M], or a scalar.

    A term that is a Module has its weights trained and saved with the policy's.
    """

    def __init__(self, choices: Mapping[str, Choice | None]) -> None:
        super().__init__()
        if not isinstance(choices, Mapping):
            raise BadInput(f"model.extra_losses must map names to class paths, not {choices!r}.")
        self.terms = {name: _build(name, choice) for name, choice in choices.items() if choice is not None}
        for name, term in self.terms.items():
            if isinstance(term, nn.Module):
                self.add_module(f"term_{name}", term)

    def forward(self, batch: Batch, output: Any, policy: nn.Module) -> dict[str, Tensor]:
        """Scalars, by their column."""
        losses = {}
        for name, term in self.terms.items():
            loss = term(batch, output, policy)
            if not isinstance(loss, Tensor) or loss.shape not in ((), batch.share.shape):
                got = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
                raise BadInput(
                    f"model.extra_losses.{name} must give a scalar or a loss for each step, {list(batch.share.shape)} "
                    f"here, but gave {got}."
                )
            losses[f"loss/{name}"] = batch.mean(loss) if loss.dim() else loss
        return losses


def _build(name: str, choice: Choice) -> Callable[..., Any]:
    key = f"model.extra_losses.{name}"
    if name in ("class_path", "init_args"):
        raise BadInput("model.extra_losses needs a name for each term, as in {my_term: {class_path: ...}}.")
    if name in TAKEN or not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise BadInput(f"{key}: a name has letters, digits, - and _, and is none of {', '.join(TAKEN)}.")
    factory, arguments = class_and_arguments(key, choice)
    try:
        term: Any = (
            factory(**arguments) if isclass(factory) else partial(factory, **arguments) if arguments else factory
        )
        signature(term.forward if isinstance(term, nn.Module) else term).bind("batch", "output", "policy")
    except (TypeError, ValueError) as error:
        raise BadInput(f"{key} cannot be built and called as (batch, output, policy) ({one_line(error)}).") from error
    return term
