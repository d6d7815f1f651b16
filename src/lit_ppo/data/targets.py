"""From a rollout to what the losses aim at: log-probs, values, advantages and value targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from lit_ppo.batch import Batch, Segment, Step, Tensors, Tree, map_tensors
from lit_ppo.moments import Moments
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.returns import gae


@dataclass(frozen=True)
class Targets:
    gamma: float
    gae_lambda: float
    normalize_advantages: bool
    batch_size: int  # the most steps that go through the network at once

    @torch.no_grad()
    def __call__(self, segment: Segment, policy: ActorCritic) -> tuple[Batch, float | None]:
        """The [T, B] batch, and the share of the returns' variance that the critic explained."""
        step, active, normalizer = segment.step, segment.step.active, policy.value_normalizer
        sample = {name: segment.extras[f"sample/{name}"] for name in segment.action}
        log_prob, output = self._evaluate(policy, step, sample)

        value = normalizer.inverse(output)
        next_value = self._next_value(policy, segment, value)
        advantage = gae(segment.reward, value, next_value, segment.ended, self.gamma, self.gae_lambda)
        target = advantage + value

        advantages, targets = Moments.of(advantage[active]), Moments.of(target[active])
        if self.normalize_advantages:
            advantage = (advantage - advantages.mean.item()) / (advantages.unbiased_std.item() + 1e-8)
        if policy.normalize_values:
            # Before the updates, so that the critic has followed the new scale by the time it next values a rollout.
            normalizer.observe(targets)
            normalizer.refresh()

        batch = Batch(step, sample, log_prob, output, normalizer(target), advantage * active, share=active.float())
        return batch, (1 - advantages.var / targets.var).item() if targets.var > 0 else None

    def _evaluate(self, policy: ActorCritic, step: Step, sample: Tensors) -> tuple[Tensor, Tensor]:
        log_probs, outputs = [], []
        flat = map_tensors(lambda tensor: tensor.flatten(0, 1), (step, sample))
        for steps, samples in self._pieces(flat, step.first.numel()):
            distribution, output = policy(steps)
            log_probs.append(distribution.log_prob(samples))
            outputs.append(output)
        return torch.cat(log_probs).view(step.first.shape), torch.cat(outputs).view(step.first.shape)

    def _next_value(self, policy: ActorCritic, segment: Segment, value: Tensor) -> Tensor:
        """The value of each step's true successor, which after an episode's end is not the next row."""
        next_value = torch.cat([value[1:], self._value(policy, segment.final_step)[None]])
        next_value[segment.terminated] = 0
        cut = segment.truncated & ~segment.terminated
        if cut.any():
            obs = map_tensors(itemgetter(cut[segment.ended]), segment.ended_obs)
            everywhere = cut.new_ones(int(cut.sum()))
            next_value[cut] = self._value(policy, Step(obs, first=~everywhere, active=everywhere))
        return next_value

    def _value(self, policy: ActorCritic, step: Step) -> Tensor:
        outputs = [policy(piece)[1] for piece in self._pieces(step, len(step.first))]
        return policy.value_normalizer.inverse(torch.cat(outputs))

    def _pieces(self, tree: Tree, length: int) -> Iterator[Tree]:
        for start in range(0, length, self.batch_size):
            yield map_tensors(itemgetter(slice(start, start + self.batch_size)), tree)
