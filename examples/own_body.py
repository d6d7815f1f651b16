"""Your own body: a mixture of experts (Jacobs et al. 1991), here after a GRU.

python -m lit_ppo fit --config own_body.yaml
"""

from itertools import pairwise

import torch
from torch import nn

from lit_ppo import Body


class MixtureOfExperts(Body):
    """Runs E small networks side by side. For each step, a gate decides how much of each one's output to use.

    Every expert sees every step, so the shapes are fixed and a step's features do not depend on the rest of its batch.
    """

    def __init__(self, inputs, hidden_sizes, experts=4):  # a body that takes hidden_sizes gets that of model.network
        super().__init__()
        self.gate = nn.Linear(inputs, experts)
        self.experts = nn.ModuleList(nn.Sequential() for _ in range(experts))
        for expert in self.experts:
            for before, after in pairwise([inputs, *hidden_sizes]):
                expert.extend([nn.Linear(before, after), nn.LayerNorm(after), nn.ReLU()])

    def forward(self, x):
        """Map [N, inputs], which come from the memory, to [N, F] features for the heads."""
        shares = self.gate(x).softmax(-1)  # [N, E]
        outputs = torch.stack([expert(x) for expert in self.experts], dim=1)  # [N, E, F]
        return (shares[..., None] * outputs).sum(1)
