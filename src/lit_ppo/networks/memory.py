"""The built-in memories, and the one tensor in which any memory's state is stored."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_ppo.networks.config import check_weights
from lit_ppo.seams import Memory
from lit_ppo.support.trees import map_tensors, tensors_in, tensors_like

FUSED_STEPS = 3  # a stretch's mean length, below which the fused kernel's set-up costs more than it saves
PLAIN_LSTM: dict = {"has_biases": True, "dropout": 0.0, "train": True, "bidirectional": False, "batch_first": False}
CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class GRU(Memory):
    """A stack of GRU cells, with a state of [M, layers, width].

    It steps cells rather than calling `nn.GRU`, because an episode may start anywhere in a chunk, and finding where
    would make the host wait for the device.
    """

    cell: type[nn.GRUCell | nn.LSTMCell] = nn.GRUCell
    parts = 1  # tensors in a cell's state

    def __init__(self, inputs: int, size: int, memory_layers: int = 1) -> None:
        super().__init__(inputs, size)
        check_weights(4 * size * (inputs + (2 * memory_layers - 1) * size), "model.network.memory_size")
        self.cells = nn.ModuleList(self.cell(size if layer else inputs, size) for layer in range(memory_layers))
        for name, weight in self.named_parameters():
            nn.init.zeros_(weight) if "bias" in name else nn.init.orthogonal_(weight)

    def initial_state(self) -> Tensor:
        return torch.zeros(len(self.cells), self.parts * self.size)

    def forward(self, x: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        sequence = x.unbind()
        keeps = (~first).unsqueeze(-1).float().unbind()
        finals = []
        for cell, start in zip(self.cells, state.unbind(1), strict=True):
            parts = start.chunk(self.parts, dim=1)
            outputs = []
            for step, keep in zip(sequence, keeps, strict=True):
                kept = [part * keep for part in parts]
                parts = cell(step, kept) if self.parts > 1 else (cell(step, *kept),)
                outputs.append(parts[0])
            sequence = tuple(outputs)
            finals.append(torch.cat(parts, dim=1))
        return torch.stack(sequence), torch.stack(finals, dim=1)


class LSTM(GRU):
    """A stack of LSTM cells, whose state has h and c side by side."""

    cell = nn.LSTMCell
    parts = 2

    def forward(self, x: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Give the stretches in which no episode starts to torch's fused kernel, where that is faster."""
        if len(x) < FUSED_STEPS or not (weights := self._fusable_weights(x)):
            return super().forward(x, first, state)
        cuts = [time for time, is_cut in enumerate(first.any(1).tolist()) if time and is_cut]
        if len(x) < FUSED_STEPS * (len(cuts) + 1):
            return super().forward(x, first, state)
        carried = state.transpose(0, 1).chunk(2, dim=-1)
        outputs = []
        for stretch, is_first in zip(x.tensor_split(cuts), first[[0, *cuts]], strict=True):
            kept = [part * ~is_first[:, None] for part in carried]
            output, hidden, cell = torch.lstm(stretch, kept, weights, num_layers=len(self.cells), **PLAIN_LSTM)
            carried = (hidden, cell)
            outputs.append(output)
        return torch.cat(outputs), torch.cat(carried, dim=-1).transpose(0, 1)

    def _fusable_weights(self, x: Tensor) -> list[Tensor]:
        """Return none outside eager float32 on a CPU, or if a cell is not torch's own, as after pruning."""
        if not x.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            return []
        if any(type(cell) is not nn.LSTMCell for cell in self.cells):
            return []
        names, weights = zip(*(pair for cell in self.cells for pair in cell.named_parameters()), strict=True)
        return list(weights) if names == CELL_WEIGHTS * len(self.cells) else []


class StatePacker:
    """Packs a tree of [M, ...] tensors into one float32 tensor.

    Rollouts, replays and ONNX files then need not know the state's structure. A single float32 tensor stays as it is.
    Integers are exact up to 2**24.
    """

    def __init__(self, start: Any) -> None:
        self.form = map_tensors(lambda part: part.detach().clone(), start)
        self.is_packed = not (isinstance(start, Tensor) and start.dtype == torch.float32)
        self.sizes = [part.numel() * (2 if part.is_complex() else 1) for part in tensors_in(start)]
        self.shape = (sum(self.sizes),) if self.is_packed else tuple(start.shape)

    def pack(self, state: Any) -> Tensor:
        if not self.is_packed:
            return state
        parts = (torch.view_as_real(part) if part.is_complex() else part for part in tensors_like(self.form, state))
        return torch.cat([part.reshape(part.shape[0], -1).float() for part in parts], dim=1)

    def unpack(self, packed: Tensor) -> Any:
        def restore(form: Tensor) -> Tensor:
            part = next(parts)
            part = torch.complex(part[:, ::2], part[:, 1::2]) if form.is_complex() else part
            return part.reshape(-1, *form.shape).to(form.dtype)

        if not self.is_packed:
            return packed
        parts = iter(packed.split(self.sizes, dim=1))
        return map_tensors(restore, self.form)
