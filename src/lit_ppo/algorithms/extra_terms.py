"""What plug-ins add to PPO: the rewards of `model.signals`, and the terms of `model.extra_losses`."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from inspect import isclass, signature
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lit_ppo.networks.policy import Policy
from lit_ppo.seams import LossTerm, RewardSignal
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.support.imports import Choice, class_and_arguments
from lit_ppo.support.moments import Moments
from lit_ppo.support.plugins import build_plugin, named_choices, named_for_built_in, with_class_path
from lit_ppo.support.user_state import remember_settings
from lit_ppo.types import Batch, Output, Segment, Tensors

if TYPE_CHECKING:
    from lit_ppo.rollout.plan import Plan


class Signals(nn.Module):
    """Holds the reward signals. Each critic has its own instance of a signal, unless the signal is `shared`.

    Args:
        implied: The signals that other keys stand for.
        taken: Names that a signal cannot have.
    """

    def __init__(
        self, choices: Mapping[str, Choice | None], implied: Mapping[str, Choice], taken: Iterable[str]
    ) -> None:
        super().__init__()
        self.by_name: dict[str, nn.ModuleList] = {}
        self._firsts: dict[str, RewardSignal] = {}
        named = named_choices("model.signals", choices, taken=[*implied, *taken, "reward"])
        for name, choice in {**implied, **named}.items():
            signal = build_plugin(f"model.signals.{name}", named_for_built_in(name, choice, RewardSignal), RewardSignal)
            if not signal.value_head and (signal.gamma is not None or not signal.episodic):
                raise BadInput(f"model.signals.{name}: gamma and episodic apply only with value_head = True.")
            self._firsts[name] = signal
            self.by_name[name] = nn.ModuleList([signal])
            self.add_module(f"signal_{name}", self.by_name[name])
        self.value_heads = [name for name, signal in self._firsts.items() if signal.value_head]

    @property
    def limits(self) -> dict[str, float]:
        return {key: limit for signal in self._firsts.values() for key, limit in signal.limits.items()}

    def setup(self, policy: Policy) -> None:
        # An actor that learns from a central critic gets its advantages, and so its signals, from there.
        critics = {team: networks for team, networks in policy.actor_critics.items() if networks.spec.has_critic}
        self._critics = list(critics)
        self.of: dict[str, dict[str, RewardSignal]] = {team: {} for team in policy.actor_critics}
        for name, first in self._firsts.items():
            served = [policy] if first.shared else list(critics.values())
            instances = [first, *(deepcopy(first) for _ in served[1:])]
            del self.by_name[name][1:]  # of an earlier policy
            self.by_name[name].extend(instances[1:])
            for signal, networks in zip(instances, served, strict=True):
                signal.attach(name, networks)
            by_critic = dict(zip(critics, instances, strict=False))
            for team, signals in self.of.items():
                signals[name] = by_critic.get(team, first)

    def follow_plan(self, plan: "Plan") -> None:
        for signal in self.modules():
            if isinstance(signal, RewardSignal):
                signal.follow_plan(plan)

    @torch.no_grad()
    def rewards(self, segments: dict[str, Segment], stats: dict[str, float]) -> dict[str, Tensors]:
        """Return the signals' rewards by team and name, and add each signal's mean reward to `stats`."""
        rewards: dict[str, Tensors] = {team: {} for team in self.of}
        for name in self.by_name:
            for team, signals in self.of.items():
                segment = segments[team]
                reward = signals[name].reward(segment) if team in self._critics else torch.zeros_like(segment.reward)
                if not isinstance(reward, Tensor) or reward.shape != segment.reward.shape:
                    wanted = f"a reward of [T, B] = {describe_shape(segment.reward)}"
                    raise BadInput(f"model.signals.{name} must give {wanted}, not {describe_shape(reward)}.")
                rewards[team][name] = reward.to(segment.reward).where(segment.step.active, 0.0)
            samples = [rewards[team][name][segments[team].step.active] for team in self._critics]
            stats[f"signal/{name}"] = Moments.of(torch.cat(samples)).mean.item()
            if not math.isfinite(stats[f"signal/{name}"]):
                raise TrainingError(f"model.signals.{name} gave a reward of NaN or inf. That epoch was not saved.")
        return rewards

    def losses(self, batch: Batch, output: Output) -> Tensors:
        signals = self.of[batch.step.team] if batch.step.team in self._critics else {}
        terms = {name: signal.loss(batch, output) for name, signal in signals.items()}
        return reduce_terms("model.signals", {name: term for name, term in terms.items() if term is not None}, batch)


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
