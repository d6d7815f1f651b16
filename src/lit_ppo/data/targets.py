"""From a rollout to what the losses aim at: log-probs, values, advantages and value targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo.batch import Batch, Segment, Step, Tensors, Tree, map_tensors
from lit_ppo.data.happo import has_central_critic, with_central_advantage
from lit_ppo.moments import Moments
from lit_ppo.networks.actor_critic import ActorCritic, Output
from lit_ppo.networks.normalizers import CLIP, Normalizer
from lit_ppo.networks.policy import Policy
from lit_ppo.returns import gae

# Given a team, whether it is the cost's, and an epoch's advantage statistics: those to standardise by.
Pool = Callable[[str, bool, Moments], Moments]


@dataclass(frozen=True)
class Targets:
    """Each step's memory was recorded while acting, so steps can go through the network in any grouping.

    K is the number of the critic's heads: one for the reward, and under a cost limit one for the cost.
    """

    policy: Policy
    gamma: float
    gae_lambda: float
    normalize_advantages: bool
    value_batch_size: int  # the most steps that go through the network at once
    sign_rewards: bool = False
    normalize_rewards: bool = False

    def unscaled_reward(self, segment: Segment) -> Tensor:
        return segment.reward.sign() if self.sign_rewards else segment.reward

    def reward(self, segment: Segment) -> Tensor:
        """As it is trained on."""
        reward = self.unscaled_reward(segment)
        return (reward / self.policy.reward_normalizer.std).clamp(-CLIP, CLIP) if self.normalize_rewards else reward

    @torch.no_grad()
    def estimate(self, segment: Segment) -> Batch:
        """The [T, B] batch, with advantages and targets still in reward units."""
        log_prob, outputs = self.evaluate(segment)
        log_prob = segment.extras.get("log_prob", log_prob)  # for steps that an earlier policy took
        value = self._denormalize(outputs)
        earned = torch.stack([self.reward(segment), segment.cost][: len(self._normalizers)], dim=-1)
        next_value, ended = self._next_value(segment, value), segment.ended[..., None]
        advantage = gae(earned, value, next_value, ended, self.gamma, self.gae_lambda)
        # From here on, heads come first: [K, T, B].
        output, target, advantage = (
            part.movedim(-1, 0).contiguous() for part in (outputs, advantage + value, advantage)
        )
        step, memory = segment.step, segment.extras.get("memory")
        sample, share = self.samples(segment), step.active.float()
        batch = Batch(step, memory, sample, log_prob, output[0], target[0], advantage[0], share)
        if len(output) > 1:
            batch = batch._replace(cost_value=output[1], cost_target=target[1], cost_advantage=advantage[1])
        return batch

    def standardize(self, batch: Batch, pool: Pool | None = None) -> tuple[Batch, float | None]:
        """The batch as the losses take it, and the share of the returns' variance that the critic explained."""
        active = batch.step.active

        def standardized(advantage: Tensor, own: Moments, is_cost: bool) -> Tensor:
            if self.normalize_advantages:
                moments = own if pool is None else pool(batch.step.team, is_cost, own)
                advantage = (advantage - moments.mean.item()) / (moments.unbiased_std.item() + 1e-8)
            return advantage * active

        advantages, targets = Moments.of(batch.advantage[active]), Moments.of(batch.target[active])
        batch = batch._replace(advantage=standardized(batch.advantage, advantages, is_cost=False))
        if self.policy.normalize_values:
            batch = batch._replace(target=_rescaled(batch.target, targets, self.policy.value_normalizer))
        if (cost := batch.cost_advantage) is not None:
            batch = batch._replace(cost_advantage=standardized(cost, Moments.of(cost[active]), is_cost=True))
        if (cost := batch.cost_target) is not None:
            batch = batch._replace(cost_target=_rescaled(cost, Moments.of(cost[active]), self._normalizers[1]))
        return batch, (1 - advantages.var / targets.var).item() if targets.var > 0 else None

    @torch.no_grad()
    def evaluate(self, segment: Segment) -> tuple[Tensor, Tensor]:
        """The log-prob of each sample, [T, B], and the critic's outputs, [T, B, K]."""
        steps = (segment.step, segment.extras.get("memory"), self.samples(segment))
        # Written in place: small results kept between the pieces' large activations would fragment the heap.
        results = segment.reward.new_empty(segment.reward.shape), self._blank_values(segment)
        flat = map_tensors(lambda tensor: tensor.flatten(0, 1), (steps, results))
        for (step, memory, sample), (log_prob, outputs) in self._pieces(flat, segment.reward.numel()):
            output = self.policy(step, memory)
            log_prob[:], outputs[:] = output.distribution.log_prob(sample), _heads(output)
        return results

    def samples(self, segment: Segment) -> Tensors:
        """The actions as they were drawn."""
        return {name: segment.extras[f"sample/{name}"] for name in self.policy.heads}

    @torch.no_grad()
    def value_at_cuts(self, segment: Segment) -> Tensor:
        """[T, B, K]: the value of the episode's last observation where a time limit cut it, and 0 elsewhere."""
        value, cut = self._blank_values(segment), segment.truncated & ~segment.terminated
        if cut.any():
            obs = map_tensors(itemgetter(cut[segment.ended]), segment.ended_obs)
            everywhere = cut.new_ones(int(cut.sum()))
            last = Step(obs, first=~everywhere, active=everywhere)
            value[cut] = self._value(last, self._memory_after(segment, cut))
        return value

    def _next_value(self, segment: Segment, value: Tensor) -> Tensor:
        """The value of each step's true successor, which after an episode's end is not the next row."""
        next_value = torch.cat([value[1:], self._value(segment.final_step, segment.final_memory)[None]])
        return torch.where(segment.ended[..., None], self.value_at_cuts(segment), next_value)

    def _memory_after(self, segment: Segment, where: Tensor) -> Tensor | None:
        if "memory" not in segment.extras:
            return None
        steps = map_tensors(itemgetter(where), (segment.step, segment.extras["memory"]))
        return torch.cat([self.policy.remember(*piece) for piece in self._pieces(steps, int(where.sum()))])

    def _value(self, step: Step, memory: Tensor | None) -> Tensor:
        outputs = [_heads(self.policy(*piece)) for piece in self._pieces((step, memory), len(step.first))]
        return self._denormalize(torch.cat(outputs))

    @property
    def _normalizers(self) -> list[Normalizer]:
        if isinstance(self.policy, ActorCritic) and self.policy.cost_head is not None:
            return [self.policy.value_normalizer, self.policy.cost_normalizer]
        return [self.policy.value_normalizer]

    def _denormalize(self, outputs: Tensor) -> Tensor:
        return torch.stack([own.inverse(outputs[..., head]) for head, own in enumerate(self._normalizers)], dim=-1)

    def _blank_values(self, segment: Segment) -> Tensor:
        return segment.reward.new_zeros(*segment.reward.shape, len(self._normalizers))

    def _pieces(self, tree: Tree, length: int) -> Iterator[Tree]:
        for start in range(0, length, self.value_batch_size):
            yield map_tensors(itemgetter(slice(start, start + self.value_batch_size)), tree)


def estimate_teams(targets: dict[str, Targets], segments: dict[str, Segment]) -> dict[str, Batch]:
    rollouts = {team: targets[team].estimate(segment) for team, segment in segments.items()}
    return with_central_advantage(rollouts) if has_central_critic(rollouts) else rollouts


def _heads(output: Output) -> Tensor:
    return torch.stack([value for value in (output.value, output.cost_value) if value is not None], dim=-1)


def _rescaled(target: Tensor, moments: Moments, normalizer: Normalizer) -> Tensor:
    """Before the updates, so that the critic has followed the new scale by the time it next values a rollout."""
    normalizer.observe(moments)
    normalizer.refresh()
    return normalizer(target)
