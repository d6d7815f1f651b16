import pickle

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from lit_ppo import PPO
from lit_ppo.support.errors import BadInput
from tests import toy_envs, toy_teams
from tests.helpers import GPU, assert_equal, train

SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 2, "num_minibatches": 2, "total_steps": 96}
REPLAY = {"replay": {"min_size": 1, "updates": 2, "admit": "all"}}
ADAMW = {"class_path": "AdamW", "init_args": {"amsgrad": True, "weight_decay": 0.1, "betas": [0.5, 0.6]}}


class Twins(nn.Module):
    """Autograd gives both weights the very same gradient tensor, and the third one that is expanded from a number."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.ones(3)) for _ in range(3))

    def forward(self, batch, output, policy):
        return (self.a + self.b).square().sum() + self.c.sum()


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (
            {"lagrangian": {"cost_limit": 1}, "ewma": {}, "extra_losses": {"t": Twins}},
            {"env": toy_envs.Picky, **REPLAY},
        ),
        ({"optimizer": ADAMW}, {"env": toy_envs.BrightSide, "env_kwargs": {"shape": (40, 40, 3)}}),
        ({"optimizer": {"init_args": {"weight_decay": 0.1}}, "ewma": {}}, {"env": toy_teams.Mixed, **REPLAY}),
    ],
)
def test_a_hook_is_called_at_each_step_and_changes_no_bit(model, data):
    calls, runs = [], []
    for callbacks in ([], [LambdaCallback(on_before_optimizer_step=lambda *_: calls.append(1))]):
        torch.manual_seed(0)
        runs.append(train(PPO(**model), *callbacks, **SMALL, **data))
    assert_equal(*(run.lightning_module.state_dict() for run in runs))
    assert_equal(*(run.optimizers[0].state_dict()["state"] for run in runs))
    assert runs[0].global_step == runs[1].global_step == len(calls) >= 12


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
def test_nothing_in_a_minibatch_waits_for_the_device(accelerator):
    calls = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    class Watched(PPO):
        def training_step(self, batch):
            if accelerator == "gpu":
                torch.cuda.set_sync_debug_mode("error")
            try:
                with Noting():
                    super().training_step(batch)
            finally:
                if accelerator == "gpu":
                    torch.cuda.set_sync_debug_mode("default")

    options = {"ewma": {}, "lagrangian": {"cost_limit": 1}, "value_clip": 1, "target_kl": 9, "anneal_clip": True}
    model = Watched(network={"memory": "gru"}, **options)
    train(model, trainer={"accelerator": accelerator}, env=toy_teams.Mixed, **SMALL)
    assert "_fused_adam_" in calls and not calls & {
        "_local_scalar_dense",
        "nonzero",
        "is_nonzero",
        "equal",
        "lift_fresh",
    }


def test_a_loss_that_records_nothing_trains_even_without_clipping():
    class Bare(PPO):
        def loss(self, batch):
            return batch.mean((self.policy(batch.step, batch.memory).value - batch.target) ** 2)

    trainer = train(Bare(max_grad_norm=None), **SMALL)
    assert (trainer.global_step, trainer.callback_metrics["env_steps"]) == (12, 96)


def test_weights_that_a_callback_unfreezes_start_to_train():
    moved = []

    class Thaw(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.policy.actor.requires_grad_(trainer.current_epoch == 1)
            self.before = parameters_to_vector(module.policy.actor.parameters())

        def on_train_epoch_end(self, trainer, module):
            moved.append(not parameters_to_vector(module.policy.actor.parameters()).equal(self.before))

    train(None, Thaw(), **SMALL)
    assert moved == [False, True, False]


def test_a_loss_that_training_step_only_returns_is_not_dropped_in_silence():
    class Habit(PPO):
        def training_step(self, batch):
            return self.ppo_loss(batch)

    with pytest.raises(BadInput, match="override loss"):
        train(Habit(), **SMALL)


def test_a_trained_module_can_be_copied_and_trained_on():
    model = train(PPO(), **SMALL).lightning_module
    before, copy = parameters_to_vector(model.parameters()), pickle.loads(pickle.dumps(model))
    train(copy, **SMALL)
    assert parameters_to_vector(model.parameters()).equal(before)
    assert not parameters_to_vector(copy.parameters()).equal(before)


def test_a_subclasss_own_groups_and_optimiser_hooks_work():
    calls = []

    class Grouped(PPO):
        def configure_optimizers(self):
            groups = [{"params": [own for own in self.parameters() if own.dim() == dim]} for dim in (1, 2)]
            optimizer = torch.optim.Adam(groups, fused=True)
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
            return optimizer

    model = train(Grouped(ewma={"decay": 0.5}), **SMALL).lightning_module
    assert len(calls) == 12 and model.proximal.of("").total.item() == pytest.approx(2 - 0.5**12)
