"""From a rollout to what the losses aim at: log-probs, values, advantages and value targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo.batch import Batch, Segment, Step, Tensors, Tree, map_tensors
from lit_ppo.moments import Moments
from lit_ppo.networks.normalizers import CLIP
from lit_ppo.networks.policy import Policy
from lit_ppo.returns import gae


@dataclass(frozen=True)
class Targets:
    """Each step's memory was recorded while acting, so steps can go through the network in any grouping."""

    policy: Policy
    gamma: float
    gae_lambda: float
    normalize_advantages: bool
    batch_size: int  # the most steps that go through the network at once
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
        log_prob, output = self.evaluate(segment)
        log_prob = segment.extras.get("log_prob", log_prob)  # for steps that an earlier policy took
        value = self.policy.value_normalizer.inverse(output)
        next_value = self._next_value(segment, value)
        advantage = gae(self.reward(segment), value, next_value, segment.ended, self.gamma, self.gae_lambda)
        step, memory = segment.step, segment.extras.get("memory")
        sample, share = self.samples(segment), step.active.float()
        return Batch(step, memory, sample, log_prob, output, advantage + value, advantage, share)

    def standardize(self, batch: Batch) -> tuple[Batch, float | None]:
        """The batch as the losses take it, and the share of the returns' variance that the critic explained."""
        active, advantage, normalizer = batch.step.active, batch.advantage, self.policy.value_normalizer
        advantages, targets = Moments.of(advantage[active]), Moments.of(batch.target[active])
        if self.normalize_advantages:
            advantage = (advantage - advantages.mean.item()) / (advantages.unbiased_std.item() + 1e-8)
        if self.policy.normalize_values:
            # Before the updates, so that the critic has followed the new scale by the time it next values a rollout.
            normalizer.observe(targets)
            normalizer.refresh()
        batch = batch._replace(target=normalizer(batch.target), advantage=advantage * active)
        return batch, (1 - advantages.var / targets.var).item() if targets.var > 0 else None

    @torch.no_grad()
    def evaluate(self, segment: Segment) -> tuple[Tensor, Tensor]:
        """The log-prob of each sample, and the critic's output."""
        steps = (segment.step, segment.extras.get("memory"), self.samples(segment))
        # Written in place: small results kept between the pieces' large activations would fragment the heap.
        results = segment.reward.new_empty(segment.reward.shape), segment.reward.new_empty(segment.reward.shape)
        flat = map_tensors(lambda tensor: tensor.flatten(0, 1), (steps, results))
        for (step, memory, sample), (log_prob, output) in self._pieces(flat, segment.reward.numel()):
            distribution, output[:] = self.policy(step, memory)
            log_prob[:] = distribution.log_prob(sample)
        return results

    def samples(self, segment: Segment) -> Tensors:
        """The actions as they were drawn."""
        return {name: segment.extras[f"sample/{name}"] for name in self.policy.heads}

    @torch.no_grad()
    def value_at_cuts(self, segment: Segment) -> Tensor:
        """[T, B]: the value of the episode's last observation where a time limit cut it, and 0 elsewhere."""
        value, cut = torch.zeros_like(segment.reward), segment.truncated & ~segment.terminated
        if cut.any():
            obs = map_tensors(itemgetter(cut[segment.ended]), segment.ended_obs)
            everywhere = cut.new_ones(int(cut.sum()))
            last = Step(obs, first=~everywhere, active=everywhere)
            value[cut] = self._value(last, self._memory_after(segment, cut))
        return value

    def _next_value(self, segment: Segment, value: Tensor) -> Tensor:
        """The value of each step's true successor, which after an episode's end is not the next row."""
        next_value = torch.cat([value[1:], self._value(segment.final_step, segment.final_memory)[None]])
        return torch.where(segment.ended, self.value_at_cuts(segment), next_value)

    def _memory_after(self, segment: Segment, where: Tensor) -> Tensor | None:
        if "memory" not in segment.extras:
            return None
        steps = map_tensors(itemgetter(where), (segment.step, segment.extras["memory"]))
        return torch.cat([self.policy.remember(*piece) for piece in self._pieces(steps, int(where.sum()))])

    def _value(self, step: Step, memory: Tensor | None) -> Tensor:
        outputs = [self.policy(*piece)[1] for piece in self._pieces((step, memory), len(step.first))]
        return self.policy.value_normalizer.inverse(torch.cat(outputs))

    def _pieces(self, tree: Tree, length: int) -> Iterator[Tree]:
        for start in range(0, length, self.batch_size):
            yield map_tensors(itemgetter(slice(start, start + self.batch_size)), tree)
