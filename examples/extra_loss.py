"""A term of your own, added to the loss and logged as loss/smooth:

python -m lit_ppo fit --config pendulum --model.extra_losses.smooth.class_path extra_loss.Smoothness \
    --model.extra_losses.smooth.init_args.weight 0.1
"""

import torch
from torch import nn


class Smoothness(nn.Module):
    """Asks that a little noise in the observation barely changes how likely the action is.

    Any weights of its own would be trained and saved with the policy's. A plain function works too.
    """

    def __init__(self, weight=0.1, noise=0.05):
        super().__init__()
        self.weight, self.noise = weight, noise

    def forward(self, batch, output, policy):
        """`output` is what `policy` made of the batch. A loss for each step, [L, M], is averaged over the real ones."""
        noisy = {
            name: part + self.noise * torch.randn_like(part) if part.is_floating_point() else part
            for name, part in batch.step.obs.items()
        }
        disturbed = policy(batch.step._replace(obs=noisy), batch.memory)
        change = disturbed.distribution.log_prob(batch.action) - output.distribution.log_prob(batch.action)
        return self.weight * change**2
