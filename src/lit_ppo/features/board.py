"""A convolutional encoder for board games."""

import math

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary
from torch import Tensor, nn

from lit_ppo import BadInput

MAX_CHANNELS, MAX_LAYERS = 1024, 50  # which keeps the weights below 500 million


class Board(nn.Module):
    """Runs 3 x 3 convolutions that keep the board's size, so that no square is lost to a stride or to pooling.

    The board is the observation, or the one entry of a Dict that has three dimensions. Other entries are appended.

    Args:
        channels: The width of each convolution.
        channels_last: Whether the planes are the board's last dimension, as in PettingZoo, or its first.
    """

    def __init__(self, space: Space, channels: tuple[int, ...] = (32, 32), channels_last: bool = True) -> None:
        super().__init__()
        if len(channels) > MAX_LAYERS or not all(type(own) is int and 1 <= own <= MAX_CHANNELS for own in channels):
            raise BadInput(f"board's channels must be at most {MAX_LAYERS} whole numbers from 1 to {MAX_CHANNELS:,}.")
        entries = dict(space) if isinstance(space, Dict) else {"": space}
        boards = [name for name, own in entries.items() if len(own.shape or ()) == 3]
        if len(boards) != 1 or not all(isinstance(own, Box | MultiBinary) for own in entries.values()):
            raise BadInput("board needs Box or MultiBinary entries, of which exactly one has three dimensions.")
        self.board, self.channels_last = boards[0], channels_last
        self.layers, inputs = nn.Sequential(), tuple(entries[self.board].shape or ())[-1 if channels_last else 0]
        for outputs in channels:
            convolution, inputs = nn.Conv2d(inputs, outputs, 3, padding=1), outputs
            nn.init.orthogonal_(convolution.weight, math.sqrt(2))
            nn.init.zeros_(convolution.get_parameter("bias"))
            self.layers.extend([convolution, nn.ReLU(inplace=True)])

    def forward(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        entries = dict(obs) if isinstance(obs, dict) else {"": obs}
        board = entries.pop(self.board)
        # A square's channels stay side by side in memory throughout, which a CPU convolves fastest.
        squares = self.layers(board.movedim(-1, 1) if self.channels_last else board).movedim(1, -1)
        return torch.cat([own.reshape(own.shape[0], -1) for own in (squares, *entries.values())], dim=1)
