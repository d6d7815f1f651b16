"""A convolutional encoder for board games."""

from itertools import pairwise

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary
from torch import Tensor, nn

from lit_ppo import BadInput
from lit_ppo.toolkit import count, orthogonal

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
        count("The number of board's channels", len(channels), low=0, high=MAX_LAYERS)
        widths = [count("board's channels", width, high=MAX_CHANNELS) for width in channels]
        entries = dict(space) if isinstance(space, Dict) else {"": space}
        boards = [name for name, entry in entries.items() if len(entry.shape or ()) == 3]
        if len(boards) != 1 or not all(isinstance(entry, Box | MultiBinary) for entry in entries.values()):
            raise BadInput("board needs Box or MultiBinary entries, of which exactly one has three dimensions.")
        self.board = boards[0]
        self.channels_last = channels_last
        planes = tuple(entries[self.board].shape or ())[-1 if channels_last else 0]
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([planes, *widths]):
            self.layers.extend([orthogonal(nn.Conv2d(inputs, outputs, 3, padding=1)), nn.ReLU(inplace=True)])

    def forward(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        entries = dict(obs) if isinstance(obs, dict) else {"": obs}
        board = entries.pop(self.board)
        # A square's channels stay side by side in memory throughout, which a CPU convolves fastest.
        squares = self.layers(board.movedim(-1, 1) if self.channels_last else board).movedim(1, -1)
        return torch.cat([part.reshape(part.shape[0], -1) for part in (squares, *entries.values())], dim=1)
