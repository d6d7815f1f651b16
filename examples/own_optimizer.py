"""Your own optimisers: Muon (Jordan et al. 2024) for the matrices of the hidden layers, and Adam for the rest.

python -m lit_ppo fit --config own_optimizer.yaml
"""

from torch.optim import Adam, Muon


def muon_and_adam(named_parameters, lr, momentum=0.95):
    """Return what Lightning's `configure_optimizers` would. `lr` is `model.learning_rate`.

    Muon makes each update orthogonal, so it takes only matrices, and it does not suit the output layers. Both
    optimisers are stepped, annealed and saved, and their gradients are clipped as one vector.
    """
    matrices, rest = [], []
    for name, weight in named_parameters:
        is_hidden_matrix = weight.dim() == 2 and "head" not in name
        (matrices if is_hidden_matrix else rest).append(weight)
    # With its updates scaled to the size of Adam's, one rate serves both.
    muon = Muon(matrices, lr=lr, momentum=momentum, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    return [muon, Adam(rest, lr=lr, eps=1e-5)]
