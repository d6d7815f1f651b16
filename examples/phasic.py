"""Phasic policy gradient (Cobbe et al. 2021): every few rollouts, an auxiliary phase teaches the actor the values.

python -m lit_ppo fit --config phasic.yaml
"""

from copy import deepcopy

import torch
from torch import nn

from lit_ppo import BatchSource, minibatches


class AuxiliaryPhase(BatchSource):
    """Fits the critic, and a second value head on the actor's features, while a KL term holds the policy in place.

    Args:
        every: The rollouts between two phases, all of which are trained on: the paper's N_pi.
        passes: The passes over them: its E_aux.
        num_minibatches: The minibatches that each rollout is cut into.
        clone_coef: The weight of the KL term: its beta_clone.
    """

    def __init__(self, every=32, passes=6, num_minibatches=4, clone_coef=1.0):
        super().__init__()
        self.every, self.passes, self.num_minibatches, self.clone_coef = every, passes, num_minibatches, clone_coef
        self.max_batches = every * passes * num_minibatches
        self.rollouts = []  # saved and restored on each rank, like any attribute that changes

    def setup(self):
        self.value_head = nn.Linear(self.policy.feature_size, 1)

    def batches(self, rollout, generator):
        """Keep the [T, B] rollout that PPO has just trained on. Once there are enough, yield the phase's batches."""
        # The critic's units drift with the running statistics, so the targets are kept in the reward's.
        self.rollouts.append(rollout._replace(target=self.policy.value_normalizer.inverse(rollout.target)))
        if len(self.rollouts) < self.every:
            return
        rollouts, self.rollouts = self.rollouts, []
        old_policy = deepcopy(self.policy).requires_grad_(False)
        for _ in range(self.passes):
            for index in torch.randperm(len(rollouts), generator=generator):
                for batch in minibatches(rollouts[index], self.num_minibatches, 1, generator):
                    yield batch, old_policy(batch.step, batch.memory).distribution

    def loss(self, pair):
        """Return the paper's joint loss plus its value loss, for whatever `batches` yielded."""
        batch, old_distribution = pair
        output, target = self.policy(batch.step, batch.memory), self.policy.value_normalizer(batch.target)
        auxiliary_error = (self.value_head(output.features).squeeze(-1) - target).square() / 2
        value_error = (output.value - target).square() / 2
        return batch.mean(auxiliary_error + self.clone_coef * old_distribution.kl(output.distribution) + value_error)
