"""Your own reward signal: curiosity, which pays for the steps whose outcome a forward model fails to predict.

python -m lit_ppo fit --config own_signal.yaml
"""

import torch
from torch import nn

from lit_ppo import RewardSignal


class Curiosity(RewardSignal):
    """Pays the forward model's squared error (Pathak et al. 2017), with the observation itself as the features.

    Args:
        weight: The weight of its advantage, beside that of the env's reward.
        hidden_size: The width of the forward model.
        decay: How much of the error's running mean is kept at each rollout.
    """

    columns = ("next_obs",)  # puts the true next observation in `batch.extras`
    value_head = True  # the critic predicts this reward's return separately,
    episodic = False  # and across episodes, or the end of one would be a loss of curiosity (Burda et al. 2019)

    def __init__(self, weight=1.0, hidden_size=64, decay=0.9):
        super().__init__()
        self.weight, self.hidden_size, self.decay = weight, hidden_size, decay
        self.mean_error = None  # an attribute that changes is saved and restored, on each rank

    def setup(self):
        """Build the forward model, now that the spaces are known. Its weights are trained with the policy's."""
        size, hidden = self.policy.observation_size, self.hidden_size
        self.model = nn.Sequential(nn.Linear(size + self.policy.action_size, hidden), nn.ELU(), nn.Linear(hidden, size))

    def error(self, step, sample, next_obs):
        """Return half the squared error at each step. The model predicts how the observation changes."""
        before, after = self.policy.flatten_observation(step.obs), self.policy.flatten_observation(next_obs)
        change = self.model(torch.cat([before, self.policy.flatten_action(sample, step)], dim=-1))
        return (before + change - after).square().sum(-1) / 2

    def reward(self, segment):
        """Return the [T, B] errors over their running mean, so that the bonus keeps its size as the model learns."""
        error = self.error(segment.step, segment.sample, segment.next_obs)
        if segment.step.active.any():  # under `data.whole_episodes`, a segment may be empty
            mean = error[segment.step.active].mean().item()
            self.mean_error = self.decay * (self.mean_error or mean) + (1 - self.decay) * mean
        return error / (self.mean_error or 1.0)

    def loss(self, batch, output):
        """Return the [L, M] errors to train the model on. Their mean is logged as loss/curiosity."""
        return self.error(batch.step, batch.action, batch.extras["next_obs"])

    def metrics(self):
        return {f"{self.name}/mean_error": self.mean_error}
