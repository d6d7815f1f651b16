import pickle

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from lit_ppo import PPO, BatchSource, Proximal, RolloutDataModule, minibatches
from lit_ppo.support.errors import BadInput
from tests import toy_envs, toy_teams
from tests.helpers import GPU, assert_equal, make_trainer, train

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
    assert len(calls) == 12 and model.proximal.by_team[""].total.item() == pytest.approx(2 - 0.5**12)


class Short(BatchSource):
    """Yields fewer batches than it may."""

    max_batches = 4

    def batches(self, rollout, generator):
        yield from minibatches(rollout, 2, 1, generator)


class Full(Short):
    max_batches = 2


@pytest.mark.parametrize(
    ("model", "data", "trainer", "expected"),
    [
        ({}, {}, {}, [3, 1]),
        ({"target_kl": 1e-12}, {"passes": 3, "num_minibatches": 4}, {}, [3, 1]),
        ({}, {"batch_sources": {"a": Short, "b": Short}}, {}, [3, 1, 2, 2]),
        ({}, {"batch_sources": {"a": Full, "b": Full}}, {}, [3, 1, 2, 2]),
        ({}, {"passes": 5}, {"limit_train_batches": 5}, [3, 2]),
    ],
    ids=["last pass", "target_kl", "short sources", "full sources", "cut short"],
)
def test_leftover_gradients_get_their_step_inside_training_step(model, data, trainer, expected):
    accumulated = []

    class Noting(PPO):
        is_inside, backward_passes = False, 0

        def training_step(self, batch, *_):
            self.is_inside = True
            super().training_step(batch)
            self.is_inside = False

        def on_after_backward(self):
            self.backward_passes += 1

        def on_before_optimizer_step(self, optimizer):
            assert self.is_inside
            accumulated.append(self.backward_passes)
            self.backward_passes = 0

    fitted = train(Noting(**model), trainer={"accumulate_grad_batches": 3, **trainer}, **SMALL | data)
    assert accumulated == expected * 3 and fitted.global_step == len(accumulated)


def test_a_scheduled_number_is_a_tensor_in_a_loss_and_a_float_to_a_callback_and_both_can_be_kept():
    in_loss, in_callback = [], []

    class Keeping(PPO):
        def ppo_loss(self, batch):
            in_loss.append(self.clip_range)
            return super().ppo_loss(batch)

    keep = LambdaCallback(on_train_batch_end=lambda _, module, *rest: in_callback.append(module.clip_range))
    train(Keeping(clip_range=0.3, anneal_clip=True), keep, **SMALL)
    expected = pytest.approx([0.3] * 4 + [0.2] * 4 + [0.1] * 4)
    assert [number.item() for number in in_loss] == expected
    assert in_callback == expected and {type(number) for number in in_callback} == {float}


def test_build_runs_once_so_that_a_layer_that_it_replaces_keeps_its_training():
    class OwnCritic(PPO):
        builds = 0

        def build(self, spec):
            super().build(spec)
            self.builds += 1
            self.policy.value_head = nn.Sequential(nn.Linear(128, 8), nn.ReLU(), nn.Linear(8, 1))

    model = OwnCritic()
    trainer = train(model, trainer={"max_epochs": 1}, **SMALL)
    trained = parameters_to_vector(model.parameters())
    trainer.save_checkpoint("own.ckpt")
    for play in (trainer.test, trainer.validate, trainer.predict):
        play(model, datamodule=trainer.datamodule)
    for same in (model, OwnCritic.load_from_checkpoint("own.ckpt")):
        assert same.builds == 1 and parameters_to_vector(same.parameters()).equal(trained)
    resumed = OwnCritic()
    make_trainer().fit(resumed, datamodule=RolloutDataModule(**SMALL), ckpt_path="own.ckpt")
    assert resumed.builds == 1


def test_a_subclass_may_use_everyday_names_for_its_own_attributes():
    names = ("calls", "rates", "log_prob", "inference", "dataset", "seed", "plan", "run")
    model, data = PPO(), RolloutDataModule(**SMALL)
    for name in names:
        setattr(model, name, 7)
        setattr(data, name, 7)
    make_trainer().fit(model, datamodule=data)
    assert {getattr(owner, name) for owner in (model, data) for name in names} == {7}


class OwnBackward(PPO):
    def gradient_step(self, batch):
        self.optimization.backward(self.loss(batch))
        self.apply_gradients()


class OwnStep(PPO):
    def apply_gradients(self):
        nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm)
        self.optimizers().step()


@pytest.mark.parametrize("subclass", [OwnBackward, OwnStep])
def test_a_subclass_that_writes_out_half_of_the_gradient_step_trains_alike(subclass):
    runs = []
    for cls in (PPO, subclass):
        torch.manual_seed(0)
        runs.append(train(cls(), batch_sources={"more": Full}, **SMALL))
    assert runs[0].global_step == runs[1].global_step == 18
    torch.testing.assert_close(*(parameters_to_vector(run.lightning_module.parameters()) for run in runs))


class Latest(Proximal):
    """Clips against the policy in training, so that nothing is ever clipped."""

    steps = 0

    def log_prob(self, batch, current):
        return current

    def after_step(self, stepped):
        self.steps += 1

    def metrics(self):
        return {"latest/steps": self.steps}


def test_a_users_proximal_policy_is_clipped_against_and_hears_of_each_step():
    plain, latest = (
        train(PPO(clip_range=1e-4, proximal=choice), **SMALL).callback_metrics for choice in (None, Latest)
    )
    assert plain["ppo/clip_fraction"] > 0 == latest["ppo/clip_fraction"]
    assert latest["latest/steps"] == 12
    with pytest.raises(BadInput, match=r"model\.proximal"):
        PPO(ewma={}, proximal=Latest)
