"""A warning for a network whose outputs differ between training and evaluation mode, as with dropout."""

from copy import deepcopy
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from lit_ppo.core.trees import tensors_in
from lit_ppo.core.types import Batch
from lit_ppo.networks.layers import evaluating
from lit_ppo.runtime.checks import rank_zero_warning

TOLERANCE = 1e-4


def warn_if_first_ratio_moves(policy: nn.Module, batch: Batch) -> None:
    """Run the batch in training and in evaluation mode, and name the first layer whose outputs differ.

    Both runs have the same weights, shapes and precision, so they round alike. They use a copy of the policy and
    restore the random generators, so the check does not change the fit.
    """
    with isolate_rng(include_cuda=batch.log_prob.is_cuda):
        try:
            policy = deepcopy(policy)
        except (TypeError, RuntimeError):  # some layers cannot be copied, and this check must not stop the fit
            return
        updating = _outputs(policy, batch)
        with evaluating(policy):
            acting = _outputs(policy, batch)
        if _differ(updating, acting):
            rank_zero_warning(
                f"The first ratio is not 1: {_find_cause(policy, batch)} gives other outputs in the updates than while "
                "acting, so steps are clipped before the policy has moved. Take dropout, BatchNorm and noise out of "
                "model.network's encoder, memory and head; LayerNorm is safe."
            )


def _find_cause(policy: nn.Module, batch: Batch) -> str:
    calls: list[tuple[nn.Module, list[Tensor]]] = []
    for part in policy.modules():  # hooks fire as layers return, so inner layers come first
        part.register_forward_hook(lambda part, _, output: calls.append((part, _copies(output))))
    _outputs(policy, batch)
    middle = len(calls)
    _outputs(policy.eval(), batch)
    pairs = zip(calls[:middle], calls[middle:], strict=False)
    layer = next((part for (part, ours), (_, theirs) in pairs if _differ(ours, theirs)), None)
    name = next((name for name, part in policy.named_modules() if part is layer), None)
    return f"the layer {name} ({type(layer).__name__})" if name else "the action head"


def _outputs(policy: nn.Module, batch: Batch) -> list[Tensor]:
    """Return the log-probabilities, and the features too: a new policy's tiny output weights can hide a change."""
    output = policy(batch.step, batch.memory)
    return [part.detach()[batch.step.active] for part in (output.features, output.distribution.log_prob(batch.action))]


def _copies(output: Any) -> list[Tensor]:
    return [part.detach().clone() for part in tensors_in(output)]  # the next layer may work in place


def _differ(first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return any(a.shape != b.shape or not torch.allclose(a, b, TOLERANCE, TOLERANCE, equal_nan=True) for a, b in pairs)
