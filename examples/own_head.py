"""Your own action head: a mixture of Gaussians, which can keep several different actions likely at once.

python -m lit_ppo fit --config own_head.yaml
"""

import math

import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from lit_ppo import ActionHead


class GaussianMixture(ActionHead):
    """Mixes K diagonal Gaussians over the A numbers of an action. The features give their weights and means.

    The base class samples, and stretches [-1, 1] over the Box. The entropy has no formula, so PPO estimates it.
    """

    spaces = (Box,)  # any other part of the action keeps its built-in head

    def __init__(self, space, features, components=3):  # the space and the width come first, and then the init_args
        super().__init__(space, features)
        size = math.prod(space.shape)
        self.logits = nn.Linear(features, components)
        self.means = nn.Linear(features, components * size)
        self.log_std = nn.Parameter(torch.full((components, size), -0.5))
        # At first the weights are equal and the means lie apart, whatever the observation.
        nn.init.orthogonal_(self.logits.weight, gain=0.01)
        nn.init.zeros_(self.logits.bias)
        nn.init.orthogonal_(self.means.weight, gain=0.01)
        nn.init.uniform_(self.means.bias, -0.5, 0.5)

    def forward(self, features, mask):
        """Map [..., F] features to a distribution over [..., A]. A Box has no mask."""
        means = self.means(features).float().unflatten(-1, self.log_std.shape)  # [..., K, A]
        # Checking the arguments would take longer than the step itself.
        choice = Categorical(logits=self.logits(features).float(), validate_args=False)
        gaussians = Independent(Normal(means, self.log_std.exp(), validate_args=False), 1, validate_args=False)
        return MixtureSameFamily(choice, gaussians, validate_args=False)

    def greedy(self, distribution):
        """Return the mean of the heaviest Gaussian. The mixture's own mean may lie between two good actions."""
        heaviest = distribution.mixture_distribution.logits.argmax(-1)
        means = distribution.component_distribution.mean
        index = heaviest[..., None, None].expand_as(means[..., :1, :])
        return means.gather(-2, index).squeeze(-2)
