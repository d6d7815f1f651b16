"""Muon (Jordan et al. 2024) for the matrices, and Adam for the rest. torch's own Muon computes in bfloat16."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Adam, Optimizer

from lit_ppo import UpdateRule
from lit_ppo.toolkit import Tensors, below_one

NEWTON_SCHULZ_STEPS = 5
QUINTIC = (3.4445, -4.7750, 2.0315)  # five steps of it take most singular values to between 0.7 and 1.2
ADAM_RMS = 0.2  # of a typical update, over the rate. Muon's are scaled to it, so one rate serves both (Liu et al. 2025)


def muon(named_parameters: list[tuple[str, Tensor]], lr: float, momentum: float = 0.95) -> list[Optimizer]:
    """Return the optimisers of `model.optimizer: muon`."""
    matrices = [weight for _, weight in named_parameters if weight.dim() >= 2]
    rest = [weight for _, weight in named_parameters if weight.dim() < 2]
    return [Muon(matrices, lr, momentum), Adam([{"params": rest}], lr, eps=1e-5, fused=True)]


class Muon(UpdateRule):
    """Nesterov momentum, made orthogonal. A convolution counts as a matrix with a row for each output channel."""

    state_names = ("momentum",)

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.95) -> None:
        super().__init__(params, {"lr": lr, "momentum": below_one("model.optimizer: momentum", momentum)})

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Tensors, group: dict) -> None:
        momentum = state["momentum"].lerp_(gradient, 1 - group["momentum"])
        nesterov = gradient.lerp(momentum, group["momentum"])
        direction = orthogonalized(nesterov.flatten(1).float())
        scale = ADAM_RMS * max(direction.shape) ** 0.5
        weight.sub_(group["lr"] * scale * direction.reshape(weight.shape))


def orthogonalized(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring the singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix of the shorter side is cheaper
        return orthogonalized(matrix.T).T
    a, b, c = QUINTIC
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
