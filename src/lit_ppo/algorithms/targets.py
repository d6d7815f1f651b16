"""Computing a segment's training rewards, advantages and value targets."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_ppo.algorithms.raw_units import check_units
from lit_ppo.algorithms.reward_scaling import RewardScaler
from lit_ppo.algorithms.segments import rebuild_segment
from lit_ppo.algorithms.time_outs import LostRewards, truncated_earlier
from lit_ppo.algorithms.values import denormalize, evaluate, is_recorded, truncation_bootstrap_value, value_of
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.normalizers import ReturnNormalizer
from lit_ppo.seams import Estimator, RewardSignal
from lit_ppo.support.distributed import fail_together
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import Moments
from lit_ppo.types import Batch, Segment, SignalTargets, Tensors

STEP_COLUMNS = ("reward", "terminated", "truncated", "next_obs")  # a plug-in's other columns are entries of `info`
REWARDS = "training_rewards"  # the column that keeps the rewards for an estimator that runs at each pass


@dataclass(frozen=True)
class TargetConfig:
    """Holds the `data` keys that the targets depend on."""

    gamma: float = 0.99
    normalize_advantages: bool = True
    normalize_rewards: bool = False
    sign_rewards: bool = False
    value_batch_size: int = 4096
    chunk_length: int = 1

    def unscaled_reward(self, segment: Segment) -> Tensor:
        return segment.reward.sign() if self.sign_rewards else segment.reward


@dataclass
class Targets:
    """Computes one actor-critic's targets. K is the number of the critic's outputs, as in `values.py`."""

    policy: ActorCritic
    config: TargetConfig
    estimator: Estimator
    signals: dict[str, RewardSignal]
    columns: tuple[str, ...] = ()  # what plug-ins ask for in `batch.extras`
    # Maps a signal's name ("" for the env's reward) and this epoch's advantages to the moments to standardise with.
    # PPO-EWMA replaces it with a moving average.
    pool: Callable[[str, Tensor], Moments] = lambda name, advantages: Moments.of(advantages)
    call: Callable = operator.call  # `model.compile` replaces it with a compiled call

    def __post_init__(self) -> None:
        is_scaled = self.config.normalize_rewards and self.policy.spec.has_critic
        self.scaler = RewardScaler(self.policy.reward_normalizer, self.config.gamma) if is_scaled else None
        self._advantage_stats: dict[str, Moments] = {}  # this epoch's, by signal
        self._lost_rewards = LostRewards()
        self._normalizers: dict[str, ReturnNormalizer] = dict(self.policy.signal_normalizers)
        if self.policy.config.normalize_values and self.policy.has_critic:  # without a critic, values stay 0
            self._normalizers[""] = self.policy.value_normalizer

    def usable(self, segment: Segment, is_first: bool) -> Segment:
        """Return the segment as it is trained on, or refuse one from which the task could not be learned."""
        with fail_together():
            self._lost_rewards.check(segment)
            if is_first:
                check_units(self.policy, segment, self.config.unscaled_reward(segment), self.config.normalize_rewards)
        return truncated_earlier(segment)

    def rewards(self, segment: Segment, signal_rewards: Tensors) -> Tensor:
        """Return the [T, B, K] rewards to train on, given the signals' own. This updates the rewards' scale."""
        reward = self.config.unscaled_reward(segment)
        if self.scaler is not None:
            reward = self.scaler(reward, segment.step)
        for name, bonus in signal_rewards.items():
            if not self.signals[name].value_head:
                reward = reward + self.signals[name].weight * bonus
        for name, normalizer in self._normalizers.items():
            normalizer.observe_rewards((signal_rewards[name] if name else reward)[segment.step.active])
        return torch.stack([reward, *(signal_rewards[name] for name in self.policy.signal_heads)], dim=-1)

    @torch.no_grad()
    def estimate(self, segment: Segment, rewards: Tensor) -> Batch:
        """Return the [T, B] rollout, with its advantages and targets still in the units of `rewards`."""
        policy, size, active = self.policy, self.config.value_batch_size, segment.step.active
        log_prob, outputs, memory = evaluate(policy, segment, size, self.config.chunk_length)
        behaviour = segment.extras.get("log_prob", log_prob)  # recorded if an earlier policy took the steps
        final_value = value_of(policy, segment.final_step, segment.final_memory, size)
        value = torch.cat([denormalize(policy, outputs), final_value[None]])
        bootstrap = truncation_bootstrap_value(policy, segment, size)

        heads = []
        for k, signal in enumerate([None, *(self.signals[name] for name in policy.signal_heads)]):
            gamma = self.config.gamma if signal is None or signal.gamma is None else signal.gamma
            if signal is None or signal.episodic:
                # On truncation, bootstrap: add gamma * V(final observation) to the last reward.
                reward, discount = rewards[..., k] + gamma * bootstrap[..., k], gamma * (~segment.ended).float()
            else:
                reward, discount = rewards[..., k], torch.full_like(log_prob, gamma)
            # No time passes at an inactive step. A player's moves are padded with copies of its next turn, and a
            # discount of 1 makes the TD errors there 0, so that they add nothing to the last move's advantage.
            discount = discount.where(active, 1.0)
            log_ratio = (log_prob - behaviour) * active
            advantage, target = self.call(self.estimator, reward, value[..., k], discount, log_ratio)
            if advantage.shape != reward.shape or target.shape != reward.shape:
                raise BadInput(f"model.estimator must give an advantage and a target of [T, B] = {list(reward.shape)}.")
            heads.append(SignalTargets(outputs[..., k].contiguous(), target.float(), advantage.float()))

        # Kept for the explained variance. Later, under `whole_episodes`, queued steps have values in older units.
        self._errors_and_targets = torch.stack([heads[0].target - value[:-1, :, 0], heads[0].target], dim=-1)[active]
        signals = dict(zip(policy.signal_heads, heads[1:], strict=True))
        steps = (segment.step, memory, segment.sample, behaviour)
        memory_every = 1 if is_recorded(segment) else self.config.chunk_length
        return Batch(*steps, *heads[0], active.float(), signals, self._extras(segment, rewards), memory_every)

    @torch.no_grad()
    def estimate_again(self, rollout: Batch) -> Batch:
        """Redo a rollout's advantages and targets with the present weights, keeping this epoch's statistics."""
        if not self.policy.spec.has_critic:
            return rollout
        fresh = self.estimate(rebuild_segment(self.policy, rollout), rollout.extras[REWARDS])
        fresh = self.adjust(self.standardize(fresh._replace(extras=rollout.extras), update_stats=False)[0])
        return fresh if fresh.action else fresh._replace(advantage=rollout.advantage)  # a central critic has no actions

    def standardize(self, rollout: Batch, update_stats: bool = True) -> tuple[Batch, float | None]:
        """Standardise the advantages and targets. Also return the critic's explained variance in the last `estimate`.

        With `update_stats`, the value normalisers are first updated with the targets. The critic is trained on the new
        scale before it evaluates another rollout.
        """
        policy, active = self.policy, rollout.step.active

        def standardized(name: str, advantage: Tensor) -> Tensor:
            if self.config.normalize_advantages:
                if update_stats:
                    self._advantage_stats[name] = self.pool(name, advantage[active])
                moments = self._advantage_stats[name]
                advantage = (advantage - moments.mean.item()) / (moments.unbiased_std.item() or 1.0)
                farthest = moments.count.sqrt().item()  # only what the moments have left out can lie beyond this
                advantage = advantage.clamp(-farthest, farthest)
            return advantage * active

        def rescaled(name: str, target: Tensor) -> Tensor:
            if (normalizer := self._normalizers.get(name)) is None:
                return target
            if update_stats:
                normalizer.observe(target[active])
                normalizer.refresh()
            return normalizer(normalizer.statistics.clip(target))

        advantage, signals = rollout.advantage, {}
        for name, own in rollout.signals.items():
            advantage = advantage + self.signals[name].weight * own.advantage
            signals[name] = SignalTargets(own.value, rescaled(name, own.target), standardized(name, own.advantage))
        unexplained, spread = Moments.of(self._errors_and_targets).std.tolist()
        target, advantage = rescaled("", rollout.target), standardized("", advantage)
        rollout = rollout._replace(target=target, advantage=advantage, signals=signals)
        return rollout, 1 - (unexplained / spread) ** 2 if spread > 0 and policy.has_critic else None

    def adjust(self, rollout: Batch) -> Batch:
        """Let each signal change the standardised advantage."""
        for signal in self.signals.values():
            rollout = rollout._replace(advantage=signal.adjust_advantage(rollout))
        return rollout

    def _extras(self, segment: Segment, rewards: Tensor) -> dict:
        """Return `Batch.extras`: the extras that plug-ins added, and the columns that they ask for."""
        own = ("memory", "log_prob", *(f"sample/{name}" for name in self.policy.heads))
        extras: dict = {name: part for name, part in segment.extras.items() if name not in own}
        columns = {*self.columns, *(STEP_COLUMNS if self.estimator.each_pass else ())} - extras.keys()
        for name in sorted(columns):
            extras[name] = getattr(segment, name) if name in STEP_COLUMNS else segment.infos[name]
        return extras | ({REWARDS: rewards} if self.estimator.each_pass else {})
