"""An auxiliary loss: the features that the actor and the critic share must also predict the next observation.

python -m lit_ppo fit --config next_observation.yaml
"""

import torch
from torch import nn

from lit_ppo import LossTerm


class NextObservation(LossTerm):
    """Predicts the next observation from the features and the action, and so trains the features too."""

    columns = ("next_obs",)  # after an episode's last step it is the final observation, and not the next one's first

    def __init__(self, weight=1.0, hidden_size=64):
        super().__init__()
        self.weight, self.hidden_size = weight, hidden_size

    def setup(self):
        """Build the predictor, now that the sizes are known. Its weights are trained and saved with the policy's."""
        policy, hidden = self.policy, self.hidden_size
        self.predictor = nn.Sequential(
            nn.Linear(policy.feature_size + policy.action_size, hidden),
            nn.ELU(),
            nn.Linear(hidden, policy.observation_size),
        )

    def forward(self, batch, output, policy):
        """Return the squared error at each step, [L, M]. `output` is what `policy` made of the batch."""
        action = policy.flatten_action(batch.action, batch.step)
        predicted = self.predictor(torch.cat([output.features, action], dim=-1))
        actual = policy.flatten_observation(batch.extras["next_obs"])  # normalised, as the networks see it
        return self.weight * (predicted - actual).square().mean(-1)
