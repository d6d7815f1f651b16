"""`model.signals`: building the reward signals, and calling them."""

import math
from collections.abc import Iterable, Mapping
from copy import deepcopy

import torch
from torch import Tensor, nn

from lit_ppo.algorithms.extra_losses import describe_shape, reduce_terms
from lit_ppo.networks.policy import Policy
from lit_ppo.seams import RewardSignal
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.imports import Choice
from lit_ppo.support.moments import Moments
from lit_ppo.support.plugins import build_plugin, named_choices, named_for_built_in
from lit_ppo.types import Batch, Output, Segment, Tensors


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
