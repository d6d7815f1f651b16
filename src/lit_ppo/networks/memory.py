"""Recurrent layers that forget at each episode's start."""

import torch
from torch import Tensor, nn

from lit_ppo.networks.config import Cell, check_weights


class Memory(nn.Module):
    """Holds no state: that goes in and comes out as [M, layers, width], with an LSTM's h and c side by side.

    It steps cells rather than calling `nn.LSTM`, because an episode may start anywhere in a chunk, and finding where
    would make the host wait for the device.
    """

    def __init__(self, cell: Cell, inputs: int, size: int, layers: int) -> None:
        super().__init__()
        check_weights(4 * size * (inputs + (2 * layers - 1) * size), "model.network.memory_size")
        self.is_lstm = cell == "lstm"
        self.state_shape = (layers, 2 * size if self.is_lstm else size)
        make = nn.LSTMCell if self.is_lstm else nn.GRUCell
        self.cells = nn.ModuleList(make(size if layer else inputs, size) for layer in range(layers))
        for name, weight in self.named_parameters():
            nn.init.zeros_(weight) if "bias" in name else nn.init.orthogonal_(weight)

    def forward(self, x: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is [L x M, inputs], time first. Gives [L x M, size] and the state after the last step."""
        if torch.is_autocast_enabled(x.device.type):  # bfloat16's rounding would pile up from step to step
            with torch.autocast(x.device.type, enabled=False):
                return self(x, first, state)
        steps = len(first) if first.dim() == 2 else 1
        sequence = x.float().reshape(steps, -1, x.shape[1]).unbind()
        keeps = (~first).reshape(steps, -1, 1).float().unbind()
        finals = []
        for cell, start in zip(self.cells, state.unbind(1), strict=True):
            parts, outputs = start.chunk(2, dim=1) if self.is_lstm else (start,), []
            for step, keep in zip(sequence, keeps, strict=True):
                kept = [part * keep for part in parts]
                parts = cell(step, kept) if self.is_lstm else (cell(step, *kept),)
                outputs.append(parts[0])
            sequence = tuple(outputs)
            finals.append(torch.cat(parts, dim=1))
        return torch.cat(sequence), torch.stack(finals, dim=1)
