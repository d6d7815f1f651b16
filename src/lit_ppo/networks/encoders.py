"""From the entries that `Inputs` gives to one vector a step, [N, size]."""

import math
from itertools import accumulate

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn

from lit_ppo.core.plugins import with_class_path
from lit_ppo.core.spaces import Layout, choices_of, shape_of
from lit_ppo.core.types import Tensors
from lit_ppo.networks.config import ImageLayout
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.pictures import CNN, Picture
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import Choice, class_and_arguments


class Flat(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.size = math.prod(shape_of(space))

    def forward(self, x: Tensor) -> Tensor:
        return x if x.dim() == 2 else x.reshape(-1, self.size)

    def summary(self) -> str:
        return f"{self.size} number{'s' * (self.size > 1)}"


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        choices = choices_of(space)
        self.size = sum(choices)
        offsets = torch.tensor([0, *accumulate(choices[:-1])]) - torch.tensor(space.start.astype(int)).flatten()
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        index = x.reshape(-1, len(self.offsets)) + self.offsets
        return torch.zeros(x.shape[0], self.size, device=x.device).scatter_(1, index, 1.0)

    def summary(self) -> str:
        return f"one-hot of {self.size}"


class EncoderBySpace(nn.Module):
    """Encodes each entry as its space suggests, and joins them."""

    def __init__(self, space: Space, layout: ImageLayout) -> None:
        super().__init__()
        self.entries = {name: _encoder_for(leaf, layout) for name, leaf in Layout(space, "obs").leaves.items()}
        self.parts = nn.ModuleList(self.entries.values())
        self.size = sum(part.size for part in self.entries.values())

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [part(inputs[name]) for name, part in self.entries.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def summary(self) -> str:
        return "; ".join(f"{name}: {part.summary()}" for name, part in self.entries.items())


class OwnEncoder(nn.Module):
    """The user's module. It gets a tensor for a plain space, and a dict by path for a Dict or Tuple."""

    def __init__(self, space: Space, choice: Choice, example: Tensors) -> None:
        super().__init__()
        self.names = list(example) if isinstance(space, Dict | Tuple) else None
        key = "model.network.encoder"
        factory, arguments = class_and_arguments(key, with_class_path(key, choice, "encoder"))
        try:
            self.module = factory(space, **arguments)
            with torch.no_grad(), evaluating(self):
                output = self(example)
        except Exception as error:
            raise BadInput(
                f"model.network.encoder cannot be built from the observation space and run ({one_line(error)})."
            ) from error
        steps = len(next(iter(example.values())))
        if not isinstance(self.module, nn.Module) or not isinstance(output, Tensor) or output.shape[:-1] != (steps,):
            got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise BadInput(f"model.network.encoder must be a Module that gives [{steps}, size] here, but gave {got}.")
        self.size = output.shape[1]

    def forward(self, inputs: Tensors) -> Tensor:
        return self.module({name: inputs[name] for name in self.names} if self.names else inputs["obs"])

    def summary(self) -> str:
        return f"{type(self.module).__name__} with {self.size} outputs"


def _encoder_for(space: Space, layout: ImageLayout) -> Flat | OneHot | CNN:
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHot(space)
    picture = Picture.of(space, layout)
    return Flat(space) if picture is None else CNN(picture)


def to_vectors(spaces: dict[str, Space], values: Tensors) -> Tensor:
    """Join [N, ...] values into [N, width], one-hot where they are choices. One outside its space gets zeros."""
    parts = []
    for name, space in spaces.items():
        value = values[name].reshape(len(values[name]), -1)
        if choices := choices_of(space):
            columns = zip(value.unbind(1), np.ravel(space.start).tolist(), choices, strict=True)  # type: ignore[attr-defined]
            parts += [part[:, None] == torch.arange(low, low + n, device=value.device) for part, low, n in columns]
        else:
            parts.append(value)
    return torch.cat([part.float() for part in parts], dim=1)
