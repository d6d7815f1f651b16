"""`model.extra_losses`: the user's own terms, added to PPO's loss without editing it."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from inspect import isclass, signature

import torch
from torch import Tensor, nn

from lit_ppo.networks.policy import Policy
from lit_ppo.seams import LossTerm
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import Choice, class_and_arguments
from lit_ppo.support.plugins import named_choices, named_for_built_in, with_class_path
from lit_ppo.support.user_state import remember_settings
from lit_ppo.types import Batch, Output, Segment, Tensors


class ExtraLosses(nn.Module):
    """Calls each term as `term(batch, output, policy)`. One that is a module is trained and saved with the policy."""

    def __init__(self, choices: Mapping[str, Choice | None]) -> None:
        super().__init__()
        named = named_choices("model.extra_losses", choices)
        self.by_name = {name: _build(name, choice) for name, choice in named.items()}
        for name, term in self.by_name.items():
            if isinstance(term, nn.Module):
                self.add_module(f"term_{name}", term)
                remember_settings(term)
        modules = {name: term for name, term in self.by_name.items() if isinstance(term, nn.Module)}
        self.plain_modules = {name: term for name, term in modules.items() if not isinstance(term, LossTerm)}

    def setup(self, policy: Policy) -> None:
        """Give each actor-critic its own instance of a `LossTerm`, since teams differ in their spaces."""
        self.of = {team: dict(self.by_name) for team in policy.actor_critics}
        actors = {team: actor_critic for team, actor_critic in policy.actor_critics.items() if actor_critic.heads}
        for name, term in self.by_name.items():
            if isinstance(term, LossTerm):
                served = actors if term.needs_actions else policy.actor_critics
                for team in self.of.keys() - served.keys():
                    del self.of[team][name]
                instances = [term, *(deepcopy(term) for _ in range(len(served) - 1))]
                for instance, (team, actor_critic) in zip(instances, served.items(), strict=True):
                    instance.attach(name, actor_critic)
                    self.of[team][name] = instance
                if len(self.of) > 1:
                    self.by_name[name] = modules = nn.ModuleList(instances)
                    self.add_module(f"term_{name}", modules)

    @torch.no_grad()
    def add_columns(self, team: str, segment: Segment) -> Segment:
        terms = [term for term in self.of[team].values() if isinstance(term, LossTerm)]
        columns = {name: column for term in terms for name, column in term.add_columns(segment).items()}
        return segment._replace(extras=segment.extras | columns)

    def losses(self, batch: Batch, output: Output, policy: Policy) -> Tensors:
        # A `LossTerm` gets the networks that it was set up for, and any other term the whole policy.
        terms = {
            name: term(batch, output, term.policy if isinstance(term, LossTerm) else policy)
            for name, term in self.of[batch.step.team].items()
        }
        reduced = reduce_terms("model.extra_losses", terms, batch)
        # Of several teams, a term may be meant for only some. A compiled loss cannot branch on a value.
        if len(self.of) == 1 and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            _check_gradients(terms)
        return reduced


def reduce_terms(key: str, terms: Mapping[str, Tensor], batch: Batch) -> Tensors:
    """Return each term as a scalar, under its logged name. A loss for each step is averaged over the active steps."""
    for name, loss in terms.items():
        if not isinstance(loss, Tensor) or loss.shape not in ((), batch.loss_weight.shape):
            wanted = f"a scalar or a loss for each step, {describe_shape(batch.loss_weight)} here"
            raise BadInput(f"{key}.{name} must give {wanted}, but gave {describe_shape(loss)}.")
    return {f"loss/{name}": batch.mean(loss) if loss.dim() else loss for name, loss in terms.items()}


def describe_shape(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def _check_gradients(terms: Tensors) -> None:
    """Refuse a term that would be logged as if it were trained on. A plain 0 may be a term that waits for its time."""
    for name, loss in terms.items():
        if not loss.requires_grad and loss.any():
            raise BadInput(
                f"model.extra_losses.{name} has no gradient, so it would change no weight. Compute it from output or "
                "policy, without detach or no_grad. To only log a number, use a plug-in's metrics."
            )


def _build(name: str, choice: Choice) -> Callable[..., Tensor]:
    key = f"model.extra_losses.{name}"
    choice = named_for_built_in(name, choice, LossTerm)
    term, arguments = class_and_arguments(key, with_class_path(key, choice, LossTerm))
    try:
        if isclass(term):
            term = term(**arguments)
        elif arguments:
            term = partial(term, **arguments)
        signature(term.forward if isinstance(term, nn.Module) else term).bind("batch", "output", "policy")
    except (TypeError, ValueError) as error:
        raise BadInput(f"{key} cannot be built and called as (batch, output, policy) ({one_line(error)}).") from error
    return term
