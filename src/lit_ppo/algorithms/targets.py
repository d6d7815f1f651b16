"""From a segment to a rollout: the rewards to train on, the advantages and the value targets.

The formulas are the pure functions of `returns.py`. This file gathers their inputs, and keeps the running statistics.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lit_ppo.algorithms.returns import RewardScaler, bootstrapped, standardized
from lit_ppo.algorithms.usable import LostRewards, check_units, truncated_earlier
from lit_ppo.algorithms.values import (
    denormalize,
    evaluate,
    is_recorded,
    rebuild_segment,
    truncation_bootstrap_value,
    value_of,
)
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.normalizers import ReturnNormalizer
from lit_ppo.seams import Estimator, Proximal, RewardSignal
from lit_ppo.support.distributed import fail_together
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import Moments, samples_at
from lit_ppo.types import Batch, Segment, SignalTargets, Tensors

STEP_COLUMNS = ("reward", "terminated", "truncated", "next_obs")  # a plug-in's other columns are entries of `info`
REWARDS = "training_rewards"  # the column that keeps the rewards for an estimator that runs at each pass
ENV = ""  # in place of a signal's name: the env's own reward


@dataclass(frozen=True)
class TargetConfig:
    """Holds the `data` keys that the targets depend on."""

    gamma: float = 0.99
    normalize_advantages: bool = True
    normalize_rewards: bool = False
    sign_rewards: bool = False
    value_batch_size: int = 4096
    chunk_length: int = 1
    gae_lambda: float = 0.95
    reward_weight: float = 1.0

    def signed(self, reward: Tensor) -> Tensor:
        return reward.sign() if self.sign_rewards else reward

    def unscaled_reward(self, reward: Tensor) -> Tensor:
        """Return what PPO and self-imitation both make of the env's reward, before any bonus or running scale."""
        return self.reward_weight * self.signed(reward)


@dataclass
class Targets:
    """Computes one team's targets. K is the number of the critic's outputs, as in `values.py`."""

    policy: ActorCritic
    config: TargetConfig
    estimator: Estimator
    signals: dict[str, RewardSignal]
    columns: tuple[str, ...] = ()  # what plug-ins ask for in `batch.extras`
    proximal: Proximal = field(default_factory=Proximal)
    call: Callable[..., tuple[Tensor, Tensor]] = operator.call  # runs the networks, compiled under `model.compile`

    def __post_init__(self) -> None:
        is_scaled = self.config.normalize_rewards and self.policy.spec.has_critic
        self.scaler = RewardScaler(self.policy.reward_normalizer, self.config.gamma) if is_scaled else None
        self._advantage_moments: dict[str, Moments] = {}  # this epoch's, by signal
        self._lost_rewards = LostRewards()
        self._normalizers: dict[str, ReturnNormalizer] = dict(self.policy.signal_normalizers)
        if self.policy.config.normalize_values and self.policy.has_critic:  # without a critic, values stay 0
            self._normalizers[ENV] = self.policy.value_normalizer

    def usable(self, segment: Segment, is_first: bool) -> Segment:
        """Return the segment as it is trained on, or refuse one from which the task could not be learned."""
        with fail_together():
            if self.config.reward_weight:
                self._lost_rewards.check(segment)
            if is_first:
                rewards = self.config.unscaled_reward(segment.reward)
                check_units(self.policy, segment, rewards, self.config.normalize_rewards)
        return truncated_earlier(segment)

    def rewards(self, segment: Segment, bonuses: Tensors) -> Tensor:
        """Return the [T, B, K] rewards to train on, given the signals' own. This updates the rewards' scale."""
        reward = self.config.signed(segment.reward)
        if self.scaler is not None:
            reward = self.scaler(reward, segment.step)
        reward = self.config.reward_weight * reward  # only now, since the scaler would divide it out
        for name, bonus in bonuses.items():
            if not self.signals[name].value_head:
                reward = reward + self.signals[name].weight * bonus
        rewards = {ENV: reward} | {name: bonuses[name] for name in self.policy.signal_heads}
        for name, normalizer in self._normalizers.items():
            normalizer.observe_rewards(samples_at(segment.step.active, rewards[name]))
        return torch.stack([*rewards.values()], dim=-1)

    @torch.no_grad()
    def estimate(self, segment: Segment, rewards: Tensor) -> Batch:
        """Return the [T, B] rollout, with its advantages and targets still in the units of `rewards`."""
        policy, size = self.policy, self.config.value_batch_size
        active = segment.step.active
        # Acting records no log-probabilities or values. One pass over all steps here is much faster.
        log_prob, outputs, memory = evaluate(policy, segment, size, self.config.chunk_length, call=self.call)
        behaviour = segment.extras.get("log_prob", log_prob)  # recorded if an earlier policy took the steps
        log_ratio = (log_prob - behaviour) * active
        next_value = value_of(policy, segment.final_step, segment.final_memory, size)
        values = torch.cat([denormalize(policy, outputs), next_value[None]])
        final_values = truncation_bootstrap_value(policy, segment, size)

        heads = {}
        for k, name in enumerate([ENV, *policy.signal_heads]):
            reward, discount = self._discounted(name, segment, rewards[..., k], final_values[..., k])
            advantage, target = self.estimator(reward, values[..., k], discount, log_ratio)  # GAE
            if advantage.shape != reward.shape or target.shape != reward.shape:
                raise BadInput(f"model.estimator must give an advantage and a target of [T, B] = {list(reward.shape)}.")
            heads[name] = SignalTargets(outputs[..., k].contiguous(), target.float(), advantage.float())
        main = heads.pop(ENV)

        # For the explained variance. A rollout source may select older steps, whose values are in older units.
        errors = main.target - values[:-1, :, 0]
        self._errors_and_targets = samples_at(active, torch.stack([errors, main.target], dim=-1))
        return Batch(
            step=segment.step,
            memory=memory,
            action=segment.sample,
            log_prob=behaviour,
            value=main.value,
            target=main.target,
            advantage=main.advantage,
            loss_weight=active.float(),
            signals=heads,
            extras=self._extras(segment, rewards),
            memory_every=1 if is_recorded(segment) else self.config.chunk_length,
        )

    def standardize(self, rollout: Batch, update_stats: bool = True) -> Batch:
        """Standardise the advantages and the targets, and let each signal adjust the advantage.

        With `update_stats`, the value normalisers are first updated with the targets. The critic is trained on the new
        scale before it evaluates another rollout.
        """
        active = rollout.step.active
        advantage = rollout.advantage
        for name, head in rollout.signals.items():
            advantage = advantage + self.signals[name].weight * head.advantage
        heads = rollout.signals | {ENV: SignalTargets(rollout.value, rollout.target, advantage)}
        if update_stats:
            for name, head in heads.items():
                self._observe(name, samples_at(active, head.target), samples_at(active, head.advantage))
        heads = {name: self._in_loss_units(name, head, active) for name, head in heads.items()}
        main = heads.pop(ENV)
        rollout = rollout._replace(target=main.target, advantage=main.advantage, signals=heads)
        for signal in self.signals.values():
            rollout = rollout._replace(advantage=signal.adjust_advantage(rollout))
        return rollout

    def explained_variance(self) -> float | None:
        """Return the share of the targets' variance that the critic predicted in the last `estimate`."""
        unexplained, spread = Moments.of(self._errors_and_targets).std.tolist()
        return 1 - (unexplained / spread) ** 2 if spread > 0 and self.policy.has_critic else None

    @torch.no_grad()
    def estimate_again(self, rollout: Batch) -> Batch:
        """Redo a rollout's advantages and targets with the present weights, keeping this epoch's statistics."""
        if not self.policy.spec.has_critic:
            return rollout
        fresh = self.estimate(rebuild_segment(self.policy, rollout), rollout.extras[REWARDS])
        fresh = self.standardize(fresh._replace(extras=rollout.extras), update_stats=False)
        return fresh if fresh.action else fresh._replace(advantage=rollout.advantage)  # a central critic has no actions

    def _discounted(self, name: str, segment: Segment, reward: Tensor, final_value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward and the discount for one of the critic's outputs."""
        signal = self.signals.get(name)
        gamma = self.config.gamma if signal is None or signal.gamma is None else signal.gamma
        if signal is None or signal.episodic:
            reward, discount = bootstrapped(reward, final_value, segment.ended, gamma)
        else:
            discount = torch.full_like(reward, gamma)
        # No time passes at an inactive step. Where padding repeats the next step, a discount of 1 makes its TD errors
        # 0, so that they add nothing to the last real step's advantage.
        return reward, discount.where(segment.step.active, 1.0)

    def _observe(self, name: str, targets: Tensor, advantages: Tensor) -> None:
        if name in self._normalizers:
            self._normalizers[name].observe(targets)
            self._normalizers[name].refresh()
        if self.config.normalize_advantages:
            self._advantage_moments[name] = self.proximal.advantage_moments(self.policy.team, name, advantages)

    def _in_loss_units(self, name: str, head: SignalTargets, active: Tensor) -> SignalTargets:
        _, target, advantage = head
        if (normalizer := self._normalizers.get(name)) is not None:
            target = normalizer(normalizer.statistics.clip(target))
        if (moments := self._advantage_moments.get(name)) is not None:
            count, mean, _ = moments.table.tolist()
            bound = math.sqrt(count)  # only a wild value, which running moments clip, can lie beyond it
            advantage = standardized(advantage, mean, moments.unbiased_std.item() or 1.0, bound)
        return SignalTargets(head.value, target, advantage * active)

    def _extras(self, segment: Segment, rewards: Tensor) -> dict[str, Any]:
        """Return `Batch.extras`: the extras that plug-ins added, and the columns that they ask for."""
        fields = ("memory", "log_prob", *(f"sample/{name}" for name in self.policy.heads))  # of the `Batch` itself
        extras = {name: part for name, part in segment.extras.items() if name not in fields}
        columns = {*self.columns, *(STEP_COLUMNS if self.estimator.each_pass else ())} - extras.keys()
        for name in sorted(columns):
            extras[name] = getattr(segment, name) if name in STEP_COLUMNS else segment.infos[name]
        return extras | ({REWARDS: rewards} if self.estimator.each_pass else {})
