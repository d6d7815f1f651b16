"""Your own memory: the linear recurrent unit (Orvieto et al. 2023).

python -m lit_ppo fit --config own_memory.yaml
"""

import math

import torch
from torch import nn

from lit_ppo import Memory


class LRU(Memory):
    """Keeps `size` complex numbers, each of which shrinks and turns a little at every step.

        h_t = lambda * h_{t-1} + sqrt(1 - |lambda|^2) * B x_t        y_t = Re(C h_t) + D x_t

    With lambda = exp(-exp(log_decay) + i exp(log_phase)), no weights can make the state blow up. The state is a pair
    of real tensors, because ONNX has no complex arithmetic. The hidden layers that follow are the nonlinearity.

    Args:
        min_radius: The smallest |lambda| at the start. A number is remembered for about 1 / (1 - |lambda|) steps.
        max_radius: The largest.
        max_phase: The largest angle that a number turns by in a step, at the start.
    """

    def __init__(self, inputs, size, min_radius=0.4, max_radius=0.99, max_phase=math.pi / 10):
        super().__init__(inputs, size)
        squared_radius = torch.empty(size).uniform_(min_radius**2, max_radius**2)  # uniform over the ring's area
        self.log_decay = nn.Parameter((-squared_radius.log() / 2).log())
        self.log_phase = nn.Parameter(torch.empty(size).uniform_(1e-4, max_phase).log())
        self.write = nn.Linear(inputs, 2 * size, bias=False)  # B: its real part, and then its imaginary part
        self.read = nn.Linear(2 * size, size, bias=False)  # C: its real part, and then minus its imaginary part
        self.skip = nn.Linear(inputs, size)  # D
        nn.init.normal_(self.write.weight, std=(2 * inputs) ** -0.5)
        nn.init.normal_(self.read.weight, std=size**-0.5)

    def initial_state(self):
        """Return one stream's state. The base class goes back to it wherever an episode starts."""
        return torch.zeros(self.size), torch.zeros(self.size)

    def step(self, x, state):
        """Map [M, inputs] and a state of two [M, size] to [M, size] and the next state."""
        radius, phase = (-self.log_decay.exp()).exp(), self.log_phase.exp()
        cos, sin, gain = radius * phase.cos(), radius * phase.sin(), (1 - radius**2).sqrt()
        (real, imag), (new_real, new_imag) = state, self.write(x).chunk(2, dim=-1)
        state = (cos * real - sin * imag + gain * new_real, sin * real + cos * imag + gain * new_imag)
        return self.read(torch.cat(state, dim=-1)) + self.skip(x), state
