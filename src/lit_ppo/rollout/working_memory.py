"""Estimating the memory that the networks need while they compute, and refusing what could not fit.

A memory whose needs are more than its layers' outputs counts them in `working_size(length)`, for one chunk. A head with
more noise than actions counts one env's in `noise_size`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.inputs import example_observations
from lit_ppo.networks.layers import evaluating
from lit_ppo.support.errors import BadInput
from lit_ppo.support.memory_limit import memory_limit

FLOAT = 4  # bytes
COPIES_IN_TRAINING = 3  # of an activation: before and after its nonlinearity, and its gradient
COPIES_OF_LOGITS = 3  # masked, normalised and exponentiated
COPIES_OF_WEIGHTS = 4  # with the gradient and Adam's two moments


def check_working_memory(policy: ActorCritic, length: int, trained: Mapping[str, int], valued: int, envs: int) -> None:
    """Refuse a batch that is too large for these networks.

    Args:
        length: The steps in a chunk.
        trained: The steps in each kind of batch that is trained on, by the key under `data` that sets them.
        valued: The steps that the critic evaluates at once.
        envs: The steps that the actor takes at once.
    """
    weights = COPIES_OF_WEIGHTS * FLOAT * sum(weight.numel() for weight in policy.parameters())
    step = _encoder_bytes(policy) + FLOAT * _numbers_after_encoder(policy, length)
    noise = FLOAT * sum(getattr(head, "noise_size", 0) for head in policy.heads.values())
    batches = {key: (steps, COPIES_IN_TRAINING * step) for key, steps in trained.items()}
    batches |= {"value_batch_size": (valued, step), "num_envs": (envs, step + COPIES_IN_TRAINING * noise)}
    limit, whose = memory_limit()
    if torch.cuda.is_initialized():  # take the larger, since the networks have not yet moved to their device
        limit, whose = max((limit, whose), (torch.cuda.get_device_properties().total_memory, "the GPU's memory"))
    for key, (steps, step_bytes) in batches.items():
        if (needed := weights + steps * step_bytes) > limit:
            chunks = " or data.chunk_length" if length > 1 else ""
            raise BadInput(
                f"The networks need about {needed / 2**30:,.1f} GiB for {steps:,} steps at once, which is more than "
                f"{whose}: {limit / 2**30:.1f} GiB. Lower data.{key}{chunks}, or the sizes under model.network."
            )


def _numbers_after_encoder(policy: ActorCritic, length: int) -> int:
    """Count one step's numbers in the memories, the bodies and the heads."""
    numbers = COPIES_OF_LOGITS * policy.action_size
    parts = [part for tower in policy.towers for part in (tower.memory, tower.layers) if part is not None]
    for layer in nn.ModuleList([*parts, policy.value_head]).modules():
        if isinstance(layer, nn.Linear):
            numbers += layer.out_features
        elif isinstance(layer, nn.RNNCellBase):
            numbers += len(layer.weight_hh)
        elif callable(working_size := getattr(layer, "working_size", None)):
            numbers += math.ceil(working_size(length) / length)
    return numbers


def _encoder_bytes(policy: ActorCritic) -> int:
    """Measure what the encoders keep of one step for the backward pass. No formula would cover a user's own."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    obs = {name: part.to(policy.device) for name, part in example_observations(policy.spec.leaves).items()}
    with evaluating(policy), torch.random.fork_rng(devices=[]), torch.enable_grad():
        inputs = policy.inputs(obs)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            features = [encoder(inputs) for tower in policy.towers for encoder in tower.encoders]
    for tensor in (*features, *inputs.values()):
        note(tensor)
    for tensor in (*policy.parameters(), *policy.buffers()):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) // 2  # for the two examples
