"""From raw observations to one flat vector a step."""

import math

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from lit_ppo.batch import Tensors
from lit_ppo.errors import BadInput
from lit_ppo.moments import Moments
from lit_ppo.networks.normalizers import CLIP, Normalizer
from lit_ppo.spaces import Layout


class BoxInput(nn.Module):
    def __init__(self, space: Box, normalize: bool) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.normalizer = Normalizer((self.size,)) if normalize else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, self.size).float()
        return x if self.normalizer is None else self.normalizer(x).clamp_(-CLIP, CLIP)


class OneHot(nn.Module):
    def __init__(self, space: Discrete) -> None:
        super().__init__()
        self.size, self.start = int(space.n), int(space.start)

    def forward(self, x: Tensor) -> Tensor:
        index = x.reshape(-1, 1).long() - self.start
        return torch.zeros(len(index), self.size, device=x.device).scatter_(1, index, 1.0)


class Encoder(nn.Module):
    """Encodes each entry by its space and joins them. Any leading shape becomes [N, size]."""

    def __init__(self, space: Space, normalize: bool) -> None:
        super().__init__()
        leaves = Layout(space, "obs").leaves
        self.inputs = {name: _input_for(name, leaf, normalize) for name, leaf in leaves.items()}
        self.parts = nn.ModuleList(self.inputs.values())  # a ModuleDict would refuse names such as "keys" or "a.b"
        self.size = sum(part.size for part in self.inputs.values())

    def forward(self, obs: Tensors) -> Tensor:
        parts = [part(obs[name]) for name, part in self.inputs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def observe(self, obs: Tensors, active: Tensor) -> None:
        """Add the active steps of all ranks to the statistics."""
        for name, normalizer in self._normalizers().items():
            normalizer.observe(Moments.of(obs[name][active].reshape(-1, len(normalizer.mean))))

    def refresh(self) -> None:
        for normalizer in self._normalizers().values():
            normalizer.refresh()

    def _normalizers(self) -> dict[str, Normalizer]:
        inputs = self.inputs.items()
        return {name: part.normalizer for name, part in inputs if isinstance(part, BoxInput) and part.normalizer}


def _input_for(name: str, space: Space, normalize: bool) -> BoxInput | OneHot:
    if isinstance(space, Box):
        return BoxInput(space, normalize)
    if isinstance(space, Discrete):
        return OneHot(space)
    raise BadInput(f"data.env: the observation {name!r} is a {space}. Box and Discrete observations are supported.")
