"""`model.signals`: building the reward signals, and calling them."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.algorithms.extra_losses import describe_shape, reduce_terms
from lit_ppo.seams import RewardSignal
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.moments import Moments
from lit_ppo.support.plugins import attach, build_plugin, named_choices, named_for_built_in
from lit_ppo.types import Batch, Output, Segment, Tensors


class Signals(nn.Module):
    """Holds the reward signals. Each critic has its own instance of a signal, unless the signal is `shared`."""

    def __init__(self, choices: Mapping[str, Any], implied: Mapping[str, Any], taken: Mapping[str, Any]) -> None:
        super().__init__()
        self.by_name: dict[str, Any] = {}
        named = named_choices("model.signals", choices, taken=[*implied, *taken, "reward"])
        for name, choice in {**implied, **named}.items():
            signal = build_plugin(f"model.signals.{name}", named_for_built_in(name, choice, RewardSignal), RewardSignal)
            if not signal.value_head and (signal.gamma is not None or not signal.episodic):
                raise BadInput(f"model.signals.{name}: gamma and episodic apply only with value_head = True.")
            self.by_name[name] = nn.ModuleList([signal])
            self.add_module(f"signal_{name}", self.by_name[name])
        self.value_heads = [name for name, (signal,) in self.by_name.items() if signal.value_head]

    @property
    def limits(self) -> dict[str, float]:
        return {key: limit for signal, *_ in self.by_name.values() for key, limit in signal.limits.items()}

    def setup(self, policy: Any) -> None:
        critics = {key: own for key, own in policy.actor_critics.items() if own.spec.has_critic}
        self._critics = list(critics)
        self.of: dict[str, dict[str, RewardSignal]] = {key: {} for key in policy.actor_critics}
        for name, instances in self.by_name.items():
            served = [policy] if instances[0].shared else list(critics.values())
            del instances[1:]  # of an earlier policy
            instances.extend([deepcopy(instances[0]) for _ in served[1:]])
            for signal, own in zip(instances, served, strict=True):
                attach(signal, name, own)
            # An actor with no critic gets its advantages, and so its signals, from the one central critic.
            by_critic = dict(zip(critics, instances, strict=False))
            for key, signals in self.of.items():
                signals[name] = by_critic.get(key, instances[0])

    @torch.no_grad()
    def rewards(self, segments: dict[str, Segment], stats: dict[str, float]) -> dict[str, Tensors]:
        """Return the signals' rewards by actor-critic and name, and add each signal's mean reward to `stats`."""
        rewards: dict[str, Tensors] = {key: {} for key in self.of}
        for name in self.by_name:
            for key, signals in self.of.items():
                segment = segments[key]
                reward = signals[name].reward(segment) if key in self._critics else torch.zeros_like(segment.reward)
                if not isinstance(reward, Tensor) or reward.shape != segment.reward.shape:
                    got, shape = describe_shape(reward), describe_shape(segment.reward)
                    raise BadInput(f"model.signals.{name} must give a reward of [T, B] = {shape}, not {got}.")
                rewards[key][name] = reward.to(segment.reward).where(segment.step.active, 0.0)
            samples = [rewards[key][name][segments[key].step.active] for key in self._critics]
            stats[f"signal/{name}"] = mean = Moments.of(torch.cat(samples)).mean.item()
            if not math.isfinite(mean):
                raise TrainingError(f"model.signals.{name} gave a reward of NaN or inf. That epoch was not saved.")
        return rewards

    def losses(self, batch: Batch, output: Output) -> Tensors:
        signals = self.of[batch.step.team] if batch.step.team in self._critics else {}
        terms = {name: signal.loss(batch, output) for name, signal in signals.items()}
        return reduce_terms("model.signals", {name: term for name, term in terms.items() if term is not None}, batch)
