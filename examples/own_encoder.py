"""Your own encoder, in place of those that the spaces choose:

python -m lit_ppo fit --config pendulum --model.network.encoder own_encoder.Fourier \
    --model.network.encoder.init_args.features 16
"""

import torch
from torch import nn


class Fourier(nn.Module):
    """The observation, beside sines and cosines of learnt mixtures of it."""

    def __init__(self, observation_space, features=32):  # the space comes first, and then the init_args
        super().__init__()
        self.mix = nn.Linear(observation_space.shape[0], features)

    def forward(self, x):
        """From [N, ...] normalised observations to [N, any width]. For a Dict space, `x` is a dict by path."""
        phase = self.mix(x)
        return torch.cat([x, phase.sin(), phase.cos()], dim=1)
