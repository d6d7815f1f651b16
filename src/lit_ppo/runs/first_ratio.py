"""Making the updates see the policy that acted, so that the probability ratio starts at 1.

The policy acts in evaluation mode, and so its actor is trained in that mode: dropout is off, and BatchNorm uses its
running statistics. Those are updated between epochs, as the observations' are.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.layers import evaluating
from lit_ppo.support.distributed import fail_together
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import map_tensors, tensors_in
from lit_ppo.types import Batch

TOLERANCE = 1e-4

Outputs = list[tuple[nn.Module, list[Tensor]]]  # of each layer, in the order in which they return


class ActingMode:
    """Holds the actors of a model in evaluation mode during one epoch's updates."""

    def __init__(self) -> None:
        self._training: list[nn.Module] = []  # the layers that were taken out of training mode
        self._batches: dict[ActorCritic, Batch] = {}  # the epoch's first batch, for each actor that has statistics
        self._checked: dict[ActorCritic, bool] = {}  # whether each actor has statistics

    def start(self, model: nn.Module) -> None:
        """Switch the actors, and a plug-in's copies of them, such as a magnet."""
        for policy in model.modules():
            if isinstance(policy, ActorCritic):
                # cuDNN computes an RNN's gradient only in training mode.
                layers = (layer for layer in _actor_layers(policy) if not isinstance(layer, nn.RNNBase))
                self._training += [layer for layer in layers if layer.training]
        for layer in self._training:
            layer.training = False

    def needs_a_batch(self, policy: ActorCritic) -> bool:
        return self._checked.get(policy, True) and policy not in self._batches

    def see(self, policy: ActorCritic, batch: Batch, precision: Callable[[], AbstractContextManager[None]]) -> None:
        """Receive a batch before it is trained on. Every rank must call this at the same point."""
        if policy not in self._checked:
            with fail_together(), precision():
                check_first_ratio(policy, batch)
            self._checked[policy] = any(map(_may_keep_statistics, _actor_layers(policy)))
        if self._checked[policy]:
            self._batches[policy] = batch

    def finish(self) -> None:
        """Go back to training mode, and let layers such as BatchNorm update their statistics from one batch."""
        self.restore()
        with torch.no_grad():
            for policy, batch in self._batches.items():
                policy(batch.step, batch.memory, with_critic=False)
        self._batches.clear()

    def restore(self) -> None:
        for layer in self._training:
            layer.training = True
        self._training.clear()


def check_first_ratio(policy: ActorCritic, batch: Batch) -> None:
    """Refuse an actor whose output for a step is random, or depends on the other steps in its batch."""
    with isolate_rng(include_cuda=batch.log_prob.is_cuda), torch.no_grad():
        with evaluating(policy):
            acting = _outputs(policy, batch)
            among_others = _outputs(policy, _with_other_streams(batch))
        updating = _outputs(policy, batch)
    if layer := _first_to_differ(policy, acting, updating, lambda output: output):
        cause = "gives random outputs even in evaluation mode, or is an RNN with dropout"
    elif layer := _first_to_differ(policy, acting, among_others, _first_vector):
        cause = "gives a step an output that depends on the other steps in its batch"
    else:
        return
    raise BadInput(
        f"{layer} {cause}, so the updates would not see the policy that acted. Take it out of model.network's encoder, "
        "memory or head. LayerNorm, and noise that is added only while self.training is true, are safe."
    )


def _actor_layers(policy: ActorCritic) -> Iterator[nn.Module]:
    if policy.actor is not None:
        yield from policy.actor.modules()
        yield from policy.action_heads.modules()


def _may_keep_statistics(layer: nn.Module) -> bool:
    is_ours = type(layer).__module__.startswith("lit_ppo.")
    return not is_ours and next(layer.buffers(recurse=False), None) is not None


def _with_other_streams(batch: Batch) -> Batch:
    """Give all streams the first one's observations. The shapes stay the same, and so does the rounding."""
    obs = map_tensors(lambda part: part[:, :1].expand_as(part).contiguous(), batch.step.obs)
    return batch._replace(step=batch.step._replace(obs=obs))


def _outputs(policy: ActorCritic, batch: Batch) -> Outputs:
    """The last entry is the policy's own: its features, since tiny output weights can hide a change, and log-probs."""
    outputs: Outputs = []

    def record(layer: nn.Module, _: object, output: object) -> None:
        outputs.append((layer, [part.clone() for part in tensors_in(output)]))  # the next layer may work in place

    with ExitStack() as hooks:
        for layer in _actor_layers(policy):
            if not isinstance(layer, torch.jit.ScriptModule):  # those take no hooks
                hooks.callback(layer.register_forward_hook(record).remove)
        output = policy(batch.step, batch.memory, with_critic=False)
    return [*outputs, (policy, [output.features, output.distribution.log_prob(batch.action)[..., None]])]


def _first_vector(output: Tensor) -> Tensor:
    """Return the part of a layer's output that is of the first step alone, wherever its batch axes are."""
    return output.flatten()[: output.shape[-1] if output.dim() > 1 else 1]


def _first_to_differ(policy: ActorCritic, first: Outputs, second: Outputs, part: Callable[[Tensor], Tensor]) -> str:
    """Name the innermost layer whose outputs differ, if the policy's do."""
    differ = partial(_differ, part)
    if not differ(first[-1][1], second[-1][1]):
        return ""
    layer = next(
        (layer for (layer, ours), (_, theirs) in zip(first, second, strict=False) if differ(ours, theirs)), policy
    )
    name = next(name for name, module in policy.named_modules() if module is layer)
    if not name:
        return f"The action head {' or '.join(type(head).__name__ for head in policy.action_heads)}"
    return f"The layer {name.replace('.module', '', 1)} ({type(layer).__name__})"


def _differ(part: Callable[[Tensor], Tensor], first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(map(part, first), map(part, second), strict=False)
    return any(a.shape != b.shape or not torch.allclose(a, b, TOLERANCE, TOLERANCE, equal_nan=True) for a, b in pairs)
