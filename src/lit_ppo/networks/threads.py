"""How many threads a network is worth."""

import os

import torch
from torch import nn

from lit_ppo.networks.pictures import CNN

SMALL_NETWORK = 1_000_000  # weights, up to which more threads cost more than they save


def choose_threads(model: nn.Module, available: int) -> None:
    """Unless the user has chosen."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    has_images = any(isinstance(part, CNN) and part.picture.is_image for part in model.modules())
    is_large = has_images or sum(weight.numel() for weight in model.parameters()) > SMALL_NETWORK
    torch.set_num_threads(available if is_large else 1)
    if not is_large:
        os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would choose again for each rank
