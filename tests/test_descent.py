import pickle

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from lit_ppo import PPO
from lit_ppo.runtime.optimization import Direct, ThroughLightning, clip_gradients
from lit_ppo.support.errors import BadInput
from tests import toy_envs, toy_teams
from tests.forks import on_ranks
from tests.helpers import GPU, TINY, assert_equal, assert_same_run, fit, refusal, train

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
def test_the_direct_step_gives_the_bits_of_torchs_optimiser_and_a_hook_is_still_called(model, data):
    calls, runs = [], []
    for callbacks in ([], [LambdaCallback(on_before_optimizer_step=lambda *_: calls.append(1))]):
        torch.manual_seed(0)
        runs.append(train(PPO(**model), *callbacks, **SMALL, **data))
    assert [type(run.lightning_module.descent) for run in runs] == [Direct, ThroughLightning]
    assert_equal(*(run.lightning_module.state_dict() for run in runs))
    assert_equal(*(run.optimizers[0].state_dict()["state"] for run in runs))
    assert runs[0].global_step == runs[1].global_step == len(calls) >= 12


def test_each_group_is_clipped_alone():
    a, b, c, d = torch.zeros(4).unbind()
    groups = [{a: torch.tensor([3.0]), b: torch.tensor([4.0])}, {}, {c: torch.tensor([0.3]), d: torch.tensor([0.4])}]
    clipped, norm = clip_gradients(groups, max_norm=1.0)
    assert [own.item() for group in clipped for own in group.values()] == pytest.approx([0.6, 0.8, 0.3, 0.4], abs=1e-6)
    assert norm == 5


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


def test_accumulating_gradients_is_refused(capsys):
    assert "data.num_minibatches" in refusal(capsys, "--trainer.accumulate_grad_batches 2")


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
    assert len(calls) == 12 and model.ewma.teams[""].total.item() == pytest.approx(2 - 0.5**12)


def test_a_hook_that_would_never_be_called_is_refused():
    class Clipping(PPO):
        def configure_gradient_clipping(self, *args, **kwargs):
            pass

    with pytest.raises(BadInput, match="configure_gradient_clipping would never be called"):
        train(Clipping(), **SMALL)


class Running(nn.Module):
    """An extra loss with a buffer that follows its own rank's data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, batch, output, policy):
        self.scale.lerp_(batch.advantage.abs().max(), 0.5)
        return output.value.square() * self.scale.item()


def test_a_buffer_of_the_users_resumes_exactly_on_two_ranks():
    options = f"{TINY} --config overlays/ddp --model.extra_losses.mine.class_path tests.test_descent.Running"
    on_ranks(2, fit, f"{options} --run_dir whole")
    on_ranks(2, fit, f"{options} --run_dir parts --trainer.max_epochs 2")
    on_ranks(2, fit, "--ckpt_path parts/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("whole", "parts")
