"""Your own value head: a critic that predicts quantiles of the return (Dabney et al. 2018).

python -m lit_ppo fit --config own_critic.yaml
"""

import torch

from lit_ppo import OutputLayer, ValueHead


class Quantiles(ValueHead):
    """Predicts K evenly spaced quantiles. The value is their mean, which is what the base class reads from them."""

    def __init__(self, features, quantiles=16):  # the width comes first, and then the init_args
        super().__init__()
        self.output = OutputLayer(features, quantiles, gain=1.0)
        self.register_buffer("levels", (torch.arange(quantiles) + 0.5) / quantiles)

    def forward(self, features):
        """Map [N, F] features to [N, K] quantiles."""
        return self.output(features)

    def loss(self, prediction, target):
        """Map [..., K] quantiles and [...] targets to each step's pinball loss.

        A target above the quantile of level t costs t times the gap, and one below it 1 - t times. That is least when a
        share t of the targets lies below.
        """
        gap = target[..., None] - prediction
        return torch.maximum(self.levels * gap, (self.levels - 1) * gap).mean(-1)
