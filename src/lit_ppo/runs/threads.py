"""How many threads a network is worth, and whether it is worth a GPU."""

import os

import torch
from torch import nn

from lit_ppo.networks.encoders import CNN

SMALL_NETWORK = 1_000_000  # weights, up to which more threads cost more than they save
SMALL_STEP = 50_000_000  # weights x steps in a minibatch, up to which a GPU would mostly wait for the host


def is_small(model: nn.Module) -> bool:
    has_images = any(isinstance(part, CNN) and part.picture.is_image for part in model.modules())
    return not has_images and _weights(model) <= SMALL_NETWORK


def is_worth_a_gpu(model: nn.Module, minibatch_size: int) -> bool:
    has_convolutions = any(isinstance(part, nn.Conv2d | nn.Conv3d) for part in model.modules())
    return has_convolutions or not is_small(model) or _weights(model) * minibatch_size > SMALL_STEP


def choose_threads(model: nn.Module, available: int) -> None:
    """Set the threads of a command's process, unless the user has chosen."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    torch.set_num_threads(1 if is_small(model) else available)
    if is_small(model):
        os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would choose again for each rank


def _weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
