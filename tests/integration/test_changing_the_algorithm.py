"""Edits that a researcher makes from outside. Each takes effect as it is written, or is refused."""

import math
import random
import re
from functools import partial
from types import MethodType

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.core.hooks import CheckpointHooks, ModelHooks
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR

from lit_ppo import (
    PPO,
    ActionHead,
    BadInput,
    Evaluation,
    Memory,
    ReplayBatch,
    RewardSignal,
    RolloutDataModule,
    RolloutSource,
    Schedule,
    load_agent,
)
from lit_ppo.algorithms.returns import GAE
from lit_ppo.cli import main
from lit_ppo.networks import heads
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.distributions import Categorical
from lit_ppo.networks.memory import StatePacker
from lit_ppo.support.seeding import test_seeds as seeds_of_the_test_command
from tests import toy_envs, toy_teams
from tests.helpers import (
    TINY,
    Spy,
    assert_equal,
    assert_same_run,
    cli,
    fit,
    make_trainer,
    refusal,
    rows,
    step_of,
    train,
)

# Four epochs of four gradient steps.
SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 2, "num_minibatches": 2, "total_steps": 128}
ONE_STEP = SMALL | {"passes": 1, "num_minibatches": 1, "total_steps": 1}
RATE = 1.5e-3  # the default
ANNEALED = [1, 0.75, 0.5, 0.25]


def column(spy, name):
    return [row[name] for row in spy.rows]


# Acting


class Noting(toy_envs.Counter):
    """Appends each action that it gets to `actions`."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions

    def reward(self, action):
        self.actions.append(int(action))
        return 1.0


@pytest.mark.parametrize("edited", ["the class", "the policy", "the head", "the actor"])
def test_a_coin_that_python_flips_while_acting_is_flipped_at_every_step(edited, monkeypatch):
    flips, taken, act = [], [], ActorCritic.act

    def flip():
        flips.append(random.randrange(2))
        return torch.full((2,), flips[-1])

    def with_coin(result):
        action, memory, extras = result
        action["action"] = extras["sample"]["action"] = flip()
        return action, memory, extras

    class Exploring(PPO):
        def build(self, spec):
            super().build(spec)
            if edited == "the policy":
                self.policy.act = lambda *given: with_coin(act(self.policy, *given))
            elif edited == "the head":
                self.policy.heads["action"].sample = lambda distribution, noise: flip()

        def make_actor(self, generator):
            actor = super().make_actor(generator)
            return (lambda *given: with_coin(actor(*given))) if edited == "the actor" else actor

    if edited == "the class":
        monkeypatch.setattr(ActorCritic, "act", lambda *given: with_coin(act(*given)))
    train(Exploring(), env=lambda: Noting(taken), **ONE_STEP | {"rollout_steps": 128, "total_steps": 4 * 128 * 2})
    assert len(flips) == 512 and 200 < sum(flips) < 312
    assert taken[::2] == taken[1::2] == flips


@pytest.mark.parametrize(
    "masked",
    [
        lambda logits, mask: logits.where(mask, heads.ILLEGAL),
        lambda logits, mask: logits.masked_fill(~mask, heads.ILLEGAL),
        lambda logits, mask: logits + ~mask * heads.ILLEGAL,
    ],
)
def test_another_spelling_of_the_mask_line_takes_no_illegal_action(masked, monkeypatch):
    def weights():
        torch.manual_seed(0)
        # The env raises on an illegal action.
        trainer = train(PPO(), env=toy_envs.Picky, **ONE_STEP | {"rollout_steps": 100, "total_steps": 400})
        return trainer.lightning_module.state_dict()

    expected, steps = weights(), []

    def forward(head, features, mask):
        steps.append(features.shape[:-1])
        logits = head.output(features)
        return Categorical(logits if mask is None else masked(logits, mask))

    monkeypatch.setattr(heads.CategoricalHead, "forward", forward)
    torch.testing.assert_close(weights(), expected)
    assert steps.count((2,)) >= 200


class Mirrored(ActionHead):
    """Has the same weights as the built-in head, so that one could load them and act the other way round."""

    def __init__(self, space, features):
        super().__init__(space, features)
        self.output, self.log_std = nn.Linear(features, 1), nn.Parameter(torch.zeros(1))

    def forward(self, features, mask):
        return torch.distributions.Normal(-self.output(features), self.log_std.exp())


def test_a_head_of_ones_own_acts_as_it_was_trained_in_load_agent_test_and_export(capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = PPO(network={"head": f"{__name__}.Mirrored", "hidden_sizes": [8]})
    train(model, env="tests.toy_envs.Aim", **SMALL).save_checkpoint("a.ckpt")
    observations = np.array([[-1.0], [1.0]], np.float32)
    mean = -model.policy.heads["action"].output(model.policy(step_of(observations), None).features)
    expected = (150 + 50 * mean.clamp(-1, 1)).detach().numpy()
    assert abs(expected - 150).min() > 1  # or the built-in head would act alike

    for agent in (model.agent(), load_agent("a.ckpt", trust=True)):
        assert np.array([agent.act(own) for own in observations]) == pytest.approx(expected)
    with pytest.raises(BadInput, match=r"Mirrored as its model.network.head.*trust=True"):
        load_agent("a.ckpt")

    cli("test --ckpt_path a.ckpt --episodes 1")
    (cue,), _ = toy_envs.Aim().reset(seed=seeds_of_the_test_command(0, 1)[0])
    score = float(re.search(r"return +mean ([-\d.]+)", capsys.readouterr().out)[1])
    assert score == pytest.approx(-abs(expected[int(cue > 0), 0] - (150 + 20 * cue)), rel=1e-3)

    cli("export --ckpt_path a.ckpt")
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": observations})
    assert exported == pytest.approx(expected, rel=1e-5)


class Negated(ActorCritic):
    def to_env(self, sample):
        return super().to_env({name: -part for name, part in sample.items()})


def replace_head(policy):
    policy.heads["action"] = policy.action_heads[0] = Mirrored(policy.spec.action, policy.feature_size)


def replace_method(policy):
    policy.heads["action"].greedy = MethodType(lambda head, distribution: -distribution.mean, policy.heads["action"])


EDITS = {
    "class": lambda policy: setattr(policy, "__class__", Negated),
    "head": replace_head,
    "method": replace_method,
    "activation": lambda policy: policy.actor.layers.add_module("1", nn.ReLU()),
    "hook": lambda policy: policy.actor.layers.register_forward_hook(lambda module, inputs, output: -output),
    "critic": lambda policy: setattr(policy, "value_head", nn.Sequential(nn.Linear(128, 1))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_that_a_file_cannot_carry_is_refused_without_its_subclass(edit, capsys):
    class Edited(PPO):
        def build(self, spec):
            if not hasattr(self, "policy"):
                super().build(spec)
                EDITS[edit](self.policy)

    train(model := Edited(), env="tests.toy_envs.Aim", **ONE_STEP).save_checkpoint("a.ckpt")

    for load in (partial(load_agent, trust=True), PPO.load_from_checkpoint):
        with pytest.raises(BadInput, match=r"cannot carry.*Edited.load_from_checkpoint"):
            load("a.ckpt")
    for command in ("test", "export"):
        assert "cannot carry" in refusal(capsys, "--ckpt_path a.ckpt", command)
    expected = model.policy.act(step_of([[1.0]]), None)[0]["action"].item()
    assert Edited.load_from_checkpoint("a.ckpt").agent().act([1.0]) == pytest.approx([expected], abs=1e-5)


def test_a_method_that_a_script_put_on_a_built_in_class_is_refused_once_it_is_gone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(heads.GaussianHead, "greedy", lambda head, distribution: -distribution.mean)
        train(env=toy_envs.Aim, **ONE_STEP).save_checkpoint("a.ckpt")
    with pytest.raises(BadInput, match=r"head.*cannot carry"):
        load_agent("a.ckpt")


def test_a_change_that_loading_does_not_repeat_is_refused_even_with_its_subclass():
    class Late(PPO):
        def on_fit_start(self):
            replace_method(self.policy)

    train(model := Late(), env=toy_envs.Aim, **ONE_STEP).save_checkpoint("a.ckpt")
    loaded = Late.load_from_checkpoint("a.ckpt")
    with pytest.raises(BadInput, match=r"changed .*head.*build"):
        loaded.agent()
    with pytest.raises(BadInput, match=r"changed .*head.*build"):
        make_trainer().test(loaded, datamodule=RolloutDataModule(toy_envs.Aim))
    replace_method(loaded.policy)
    assert loaded.agent().act([1.0]) == model.agent().act([1.0])


def test_a_subclass_that_leaves_acting_alone_and_a_callback_that_watches_it_need_no_code_to_load():
    class Penalised(PPO):
        def ppo_loss(self, batch):
            return super().ppo_loss(batch) + self.policy(batch.step, batch.memory).value.square().mean()

    def watch(trainer, model):
        model.policy.actor.layers.register_forward_hook(lambda *_: None)

    for model, callbacks in [(Penalised(), []), (PPO(), [LambdaCallback(on_fit_start=watch)])]:
        train(model, *callbacks, env=toy_envs.Aim, **ONE_STEP).save_checkpoint("a.ckpt")
        assert load_agent("a.ckpt").act([1.0]) == model.agent().act([1.0])


# The loss


@pytest.mark.parametrize("network", [{}, {"memory": "gru", "memory_size": 4}])
@pytest.mark.parametrize(("target_kl", "steps"), [(1e-12, 2), (1e6, 6)])
def test_the_kl_stop_works_with_a_loss_that_logs_nothing(target_kl, steps, network):
    class Silent(PPO):
        def ppo_loss(self, batch):
            log_prob = self.policy(batch.step, batch.memory).distribution.log_prob(batch.action)
            return -batch.mean((log_prob - batch.log_prob).exp() * batch.advantage)

    model = Silent(learning_rate=0.01, target_kl=target_kl, network=network)
    train(model, spy := Spy(), **SMALL | {"passes": 3, "total_steps": 64})
    assert [len(batches) for batches in spy.batches] == [steps] * 2


def test_any_kind_of_number_can_be_recorded():
    numbers = {"float": 0.5, "int": 3, "bool": True, "numpy": np.float32(1.5), "array": np.array(2.0)}
    tensors = {"double": torch.tensor(0.25).double(), "long": torch.tensor(7), "one": torch.tensor([4.0])}

    class Recording(PPO):
        def ppo_loss(self, batch):
            self.epoch_log.record(numbers | tensors | {"step": self.global_step})
            if self.global_step % 2:
                self.epoch_log.record({"odd_step": self.global_step})
            return super().ppo_loss(batch)

    train(Recording(target_kl=1e6), spy := Spy(), **SMALL)
    for name, value in (numbers | tensors).items():
        assert column(spy, name) == [float(value)] * 4
    assert (column(spy, "step"), column(spy, "odd_step")) == ([1.5, 5.5, 9.5, 13.5], [2, 6, 10, 14])


def test_recording_more_than_one_number_is_refused_by_name():
    class Recording(PPO):
        def ppo_loss(self, batch):
            self.epoch_log.record({"mine": batch.advantage})
            return super().ppo_loss(batch)

    with pytest.raises(BadInput, match=r"'mine'.*\[1, 16\].*batch.mean"):
        train(Recording(), **SMALL)


# Hooks

HOOKS = [name for cls in (ModelHooks, CheckpointHooks) for name in vars(cls) if name.startswith("on_")]
HOOKS += ["prepare_data", "setup", "teardown", "configure_model"]


class OwnSteps(PPO):
    """Overrides the hooks that have a job to do, as Lightning's manual shows."""

    def configure_callbacks(self):
        return [LambdaCallback()]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch

    def training_step(self, batch, batch_idx):
        self.gradient_step(batch)

    def backward(self, loss):
        loss.backward()

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad()

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)


def without_super(names):
    """Return a subclass whose hooks of these names only note that they were called, and the set that they add to."""
    called = set()
    hooks = {name: lambda self, *_, name=name, **__: called.add(name) for name in names}
    return type("Overriding", (OwnSteps,), hooks), called


def test_a_run_with_every_hook_overridden_without_super_is_the_same_run():
    cls, called = without_super(HOOKS)
    options = f"{TINY} --data.total_steps 128 --config overlays/ewma --model.anneal_clip true"
    fit(f"{options} --run_dir plain")
    assert main(f"fit {options} --run_dir run --trainer.max_epochs 2".split(), model_class=cls) == 0
    # The limit on epochs only keeps a run that misses its end from going on for ever.
    assert main(["fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.max_epochs", "9"], model_class=cls) == 0

    assert [row["env_steps"] for row in rows("run")] == [32, 64, 96, 128]
    assert [row["ppo/learning_rate"] / RATE for row in rows("run")] == pytest.approx(ANNEALED)
    assert_same_run("run", "plain")
    agents = [load_agent(f"{name}/checkpoints/last.ckpt") for name in ("run", "plain")]
    assert agents[0].value(np.ones(4)) == agents[1].value(np.ones(4))
    assert called >= {name for name in HOOKS if not re.search("validation|test|predict", name)}


def test_the_same_holds_under_a_plain_trainer_and_for_hooks_that_come_from_a_mixin():
    mixin = type("Mixin", (), {name: lambda self, *_, **__: None for name in HOOKS})
    found = []
    for cls in (PPO, type("Mixed", (mixin, PPO), {})):
        torch.manual_seed(0)
        trainer = train(cls(), spy := Spy(), trainer={"max_epochs": 9}, **SMALL)
        trainer.save_checkpoint("a.ckpt")
        found.append(cls.load_from_checkpoint("a.ckpt").state_dict())
        assert column(spy, "env_steps") == [32, 64, 96, 128]
        assert "test/return" in trainer.test(datamodule=trainer.datamodule, ckpt_path="a.ckpt", verbose=False)[0]
    assert_equal(*found)


def test_a_subclass_keeps_its_own_state_in_the_checkpoint_hooks_with_or_without_super():
    class Parent(PPO):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["parent"] = 1

        def on_load_checkpoint(self, checkpoint):
            self.found = [checkpoint["parent"]]

    class Child(Parent):
        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            checkpoint["child"] = 2

        def on_load_checkpoint(self, checkpoint):
            super().on_load_checkpoint(checkpoint)
            self.found.append(checkpoint["child"])

    assert resumes_exactly(Child).found == [1, 2]


def test_epochs_that_the_trainer_adds_after_the_end_never_get_a_negative_rate():
    train(PPO(anneal_clip=True), spy := Spy(), trainer={"min_epochs": 6, "max_epochs": 9}, **SMALL)
    assert [rate / RATE for rate in column(spy, "ppo/learning_rate")] == pytest.approx([*ANNEALED, 0, 0])


# Rates and optimisers


def actor_and_critic(model):
    actor = model.policy.actor_weights()
    return list(actor.values()), [own for name, own in model.policy.named_parameters() if name not in actor]


class Rates(Spy):
    """Also keeps the rates that the optimisers have inside each of their steps."""

    def on_train_start(self, trainer, module):
        self.used = []
        for optimizer in trainer.optimizers:
            optimizer.register_step_pre_hook(lambda own, *_: self.used.extend(each["lr"] for each in own.param_groups))


class TwoRates(PPO):
    def configure_optimizers(self):
        actor, critic = actor_and_critic(self)
        return torch.optim.SGD([{"params": actor, "lr": 1e-4, "name": "actor"}, {"params": critic, "lr": 5e-3}])


@pytest.mark.parametrize(("anneal", "factors"), [(False, [1] * 4), (True, ANNEALED)])
def test_each_groups_rate_is_used_and_logged_and_annealing_multiplies_it(anneal, factors):
    train(TwoRates(anneal=anneal), spy := Rates(), **SMALL)
    for index, (name, rate) in enumerate({"actor": 1e-4, "1": 5e-3}.items()):
        expected = [rate * factor for factor in factors]
        assert spy.used[index::2] == pytest.approx(np.repeat(expected, 4))
        assert column(spy, f"ppo/learning_rate/{name}") == pytest.approx(expected)


class TwoOptimizers(PPO):
    def configure_optimizers(self):
        actor, critic = actor_and_critic(self)
        return [torch.optim.SGD(actor, lr=1e-4), torch.optim.SGD(critic, lr=5e-3)]


@pytest.mark.parametrize("cls", [TwoRates, TwoOptimizers])
def test_the_gradient_is_clipped_as_one_vector_over_all_groups_and_optimisers(cls):
    raw, clipped = [], []

    def note(found, trainer, model, *_):
        found.append(parameters_to_vector(weight.grad for weight in model.parameters()))

    watch = LambdaCallback(on_after_backward=partial(note, raw), on_before_optimizer_step=partial(note, clipped))
    trainer = train(cls(max_grad_norm=0.01), watch, **ONE_STEP)
    torch.testing.assert_close(clipped[0], raw[0] * 0.01 / raw[0].norm(), rtol=1e-4, atol=0)
    assert trainer.callback_metrics["ppo/grad_norm"].item() == pytest.approx(raw[0].norm().item())


def scheduled(scheduler, **config):
    class Scheduled(PPO):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler(optimizer), **config}}

    return Scheduled


HALVING = partial(StepLR, step_size=1, gamma=0.5)
# Each scheduler, and its factor at each of the 16 gradient steps. To the plateau, rising `env_steps` get worse.
SCHEDULERS = {
    "epoch": (scheduled(HALVING), np.repeat([1, 1 / 2, 1 / 4, 1 / 8], 4)),
    "second epoch": (scheduled(HALVING, frequency=2), np.repeat([1, 1 / 2], 8)),
    "step": (scheduled(HALVING, interval="step"), 0.5 ** np.arange(16)),
    "third step": (scheduled(HALVING, interval="step", frequency=3), 0.5 ** (np.arange(16) // 3)),
    "closed form": (scheduled(partial(LambdaLR, lr_lambda=lambda n: n + 1), interval="step"), np.arange(1, 17)),
    "plateau": (
        scheduled(partial(ReduceLROnPlateau, factor=0.5, patience=0), monitor="env_steps"),
        np.repeat([1, 1, 1 / 2, 1 / 4], 4),
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("anneal", "factors"), [(False, [1] * 4), (True, ANNEALED)])
def test_a_schedulers_rate_is_used_and_logged_and_annealing_multiplies_it(name, anneal, factors):
    cls, own = SCHEDULERS[name]
    train(cls(anneal=anneal), spy := Rates(), **SMALL)
    expected = 0.01 * own * np.repeat(factors, 4)
    assert spy.used == pytest.approx(expected)
    assert column(spy, "ppo/learning_rate") == pytest.approx(expected.reshape(4, 4).mean(1))


def test_an_epoch_that_the_kl_stop_cuts_short_still_steps_its_scheduler():
    train(scheduled(HALVING)(anneal=False, target_kl=1e-12), spy := Rates(), **SMALL)
    assert spy.used == pytest.approx(np.repeat([0.01, 0.005, 0.0025, 0.00125], 2))


@pytest.mark.parametrize("config", [{"monitor": "no/such"}, {}])
def test_a_plateau_scheduler_with_nothing_to_monitor_is_refused(config):
    with pytest.raises(Exception, match="monitor") as caught:
        train(scheduled(ReduceLROnPlateau, **config)(), **SMALL)
    assert caught.typename in ("BadInput", "MisconfigurationException")


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start"])
@pytest.mark.parametrize("how", ["sets the group's rate", "scales the group's rate", "sets the model's rate"])
def test_a_rate_that_a_callback_sets_is_used_and_logged_and_annealing_multiplies_it(how, hook):
    def change(trainer, model, *_):
        (group,) = trainer.optimizers[0].param_groups
        if trainer.global_step != 4:
            return
        if how == "sets the group's rate":
            group["lr"] = RATE / 10
        elif how == "scales the group's rate":
            group["lr"] *= 0.1
        else:
            model.learning_rate = RATE / 10

    train(PPO(), LambdaCallback(**{hook: change}), spy := Rates(), **SMALL)
    expected = np.array([RATE, RATE / 10, RATE / 10, RATE / 10]) * ANNEALED
    assert spy.used == pytest.approx(np.repeat(expected, 4))
    assert column(spy, "ppo/learning_rate") == pytest.approx(expected)


def resumes_exactly(make_model, **options):
    """Check that a run that pauses after two epochs ends as one that does not. Return the resumed model."""
    trainers = []
    for max_epochs, ckpt_path in [(-1, None), (2, None), (-1, "paused.ckpt")]:
        torch.manual_seed(len(trainers) // 2)
        trainers.append(trainer := make_trainer(max_epochs=max_epochs, **options))
        trainer.fit(make_model(), datamodule=RolloutDataModule(**SMALL), ckpt_path=ckpt_path)
        if max_epochs == 2:
            trainer.save_checkpoint("paused.ckpt")
    whole, _, resumed = trainers
    assert_equal(*(own.lightning_module.state_dict() for own in (whole, resumed)))
    assert_equal(*([each.state_dict()["state"] for each in own.optimizers] for own in (whole, resumed)))
    assert whole.global_step == resumed.global_step
    return resumed.lightning_module


def matrices_apart(named):
    matrices, rest = ([weight for _, weight in named if (weight.dim() == 2) == wanted] for wanted in (True, False))
    optimizers = [torch.optim.SGD(matrices, lr=0.01, momentum=0.9), torch.optim.Adam(rest, lr=0.002)]
    return optimizers, [{"scheduler": HALVING(optimizers[1]), "interval": "step", "frequency": 3}]


def test_two_optimisers_both_step_and_resume_exactly():
    model = resumes_exactly(lambda: PPO(optimizer=matrices_apart))
    sgd, adam = model.trainer.optimizers
    assert len(sgd.state) + len(adam.state) == len(list(model.parameters()))
    assert all(state["momentum_buffer"].any() for state in sgd.state.values())
    assert {state["step"].item() for state in adam.state.values()} == {16}
    assert model.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 16 // 3


def test_steps_that_end_an_accumulation_early_count_for_the_schedulers_of_two_optimisers():
    trainer = train(
        PPO(optimizer=matrices_apart), trainer={"accumulate_grad_batches": 3}, **SMALL | {"total_steps": 192}
    )
    assert trainer.global_step == 2 * 12 and trainer.lr_scheduler_configs[0].scheduler.last_epoch == 12 // 3


@pytest.mark.parametrize("name", ["epoch", "closed form", "plateau"])
def test_a_scheduler_under_annealing_resumes_exactly(name):
    cls, factors = SCHEDULERS[name]
    row = resumes_exactly(cls).epoch_log.row
    assert row["ppo/learning_rate"] == pytest.approx(0.01 * factors[-4:].mean() * 0.25)


# Schedules


def test_schedules_set_any_coefficient_and_log_the_value_that_was_used():
    seen = []
    schedules = {"entropy_coef": {"end": 0.0}, "learning_rate": {"end": 0.002}, "sil.coef": {"end": 3}}
    schedules["sil.clip"] = {"end": 2, "fraction": 0.5}
    model = PPO(entropy_coef=0.4, sil={"coef": 1.0}, schedules=schedules)
    watch = LambdaCallback(on_before_backward=lambda trainer, model, loss: seen.append(model.entropy_coef))
    train(model, watch, spy := Rates(), replay={"updates": 0}, **SMALL)

    assert seen == pytest.approx(np.repeat([0.4, 0.3, 0.2, 0.1], 4))
    assert column(spy, "schedule/entropy_coef") == pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert column(spy, "schedule/sil.coef") == pytest.approx([1, 1.5, 2, 2.5])
    assert column(spy, "schedule/sil.clip") == pytest.approx([1, 1.5, 2, 2])
    assert spy.used[::4] == pytest.approx([RATE, 1.625e-3, 1.75e-3, 1.875e-3])
    assert column(spy, "schedule/learning_rate") == pytest.approx(spy.used[::4])
    for row, coef in zip(spy.rows, seen[::4], strict=True):
        total = row["loss/policy"] + 0.5 * row["loss/value"] - coef * row["loss/entropy"]
        assert row["loss/total"] == pytest.approx(total, abs=1e-5)
    assert (model.entropy_coef, model.learning_rate) == (0.4, RATE)  # so that another fit starts from them


class Halving(Schedule):
    """Halves its value after each interval, and keeps the KL divergences that it was told."""

    def __init__(self, interval):
        super().__init__()
        self.interval, self.seen = interval, []

    def observe(self, stats):
        self.seen.append(stats["ppo/approx_kl"])

    def forward(self, initial, progress):
        return initial * 0.5 ** len(self.seen)


@pytest.mark.parametrize(("interval", "steps"), [("pass", 2), ("step", 1)])
def test_a_schedule_of_ones_own_reacts_to_each_interval_and_resumes_exactly(interval, steps):
    def make_model():
        return PPO(schedules={"learning_rate": {"class_path": Halving, "init_args": {"interval": interval}}})

    train(model := make_model(), spy := Rates(), **SMALL)
    assert spy.used == pytest.approx(RATE * 0.5 ** (np.arange(16) // steps))
    seen = np.reshape(model.schedules.entries["learning_rate"].schedule.seen, (4, -1))
    assert seen.mean(1) == pytest.approx(column(spy, "ppo/approx_kl"), rel=1e-4, abs=1e-12)
    resumes_exactly(make_model)


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ({"entropy_ceof": {"end": 0}}, "entropy_coef"),
        ({"anneal": {"end": 0}}, "not a number"),
        ({"clip_range": "cosine"}, "must be linear or adaptive_kl or a class path"),
        ({"clip_range": {"end": math.nan}}, "end"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(schedules, message):
    with pytest.raises(BadInput, match=message):
        train(PPO(schedules=schedules), **SMALL)


# Infos and reward signals


class Succeeding(toy_envs.Counter):
    """Every other episode is a success. At its three steps, `level` is 1, 2 and 6."""

    def __init__(self, key="is_success"):
        super().__init__()
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode if seed is None else seed % 2
        return super().reset(seed=seed)

    def info(self):
        level = [1, 2, 6][self.t - 1]
        return {self.key: self.t == 3 and self.episode % 2 == 0, "last": level, "sum": level, "mean": level}


class SucceedingTeam(toy_teams.Crew):
    """The same for two agents."""

    def __init__(self):
        super().__init__(spans=[(0, 3)] * 2)
        self.twin = Succeeding()

    def reset(self, seed=None, options=None):
        self.twin.reset(seed=seed)
        return super().reset(seed)

    def step(self, actions):
        *_, self.last_info = self.twin.step(0)
        return super().step(actions)

    def info(self, i):
        return self.last_info if self.t else {}


@pytest.fixture
def registered(monkeypatch):
    """Register the env with a vector form of its own, which resets on the next step."""

    def vector(num_envs, **_):
        return toy_envs.vector("NextStep", num_envs, Succeeding)

    spec = gym.envs.registration.EnvSpec("Succeeding-v0", Succeeding, vector_entry_point=vector)
    monkeypatch.setitem(gym.registry, spec.id, spec)


@pytest.mark.parametrize(
    "data",
    [
        {"env": Succeeding},
        {"env": Succeeding, "env_kwargs": {"key": "success"}},
        {"env": Succeeding, "vectorization": "async"},
        {"env": "Succeeding-v0", "vectorization": "native"},
        {"env": lambda: toy_envs.vector("SameStep", 2, Succeeding)},
        {"env": lambda: toy_envs.vector("Disabled", 2, Succeeding)},
        {"env": SucceedingTeam},
        {"env": SucceedingTeam, "vectorization": "async", "multi_agent": {"method": "mappo"}},
    ],
)
def test_success_and_info_keys_are_the_same_for_every_kind_of_env_and_in_evaluation(data, registered):
    info_keys = {"last": "last", "sum": "sum", "mean": "mean"}
    row = train(None, Evaluation(episodes=4), info_keys=info_keys, **ONE_STEP, **data).callback_metrics
    # A team's entry is pooled over its agents, so only the success is the same.
    expected = {"success": 0.5} | ({} if data["env"] is SucceedingTeam else {"last": 6, "sum": 9, "mean": 3})
    for prefix in ("episode", "eval"):
        assert {name: row[f"{prefix}/{name}"].item() for name in expected} == expected


def test_a_list_of_info_keys_logs_last_values_and_one_that_never_comes_is_pointed_out(capsys):
    fit(f"{TINY} --data.env {__name__}.Succeeding --data.info_keys [sum,smu] --data.total_steps 64 --run_dir run")
    assert [row["episode/sum"] for row in rows("run")] == [6, 6] and "episode/smu" not in rows("run")[-1]
    assert "".join(capsys.readouterr()).count("No env has given info['smu']") == 1


class Bonus(RewardSignal):
    def __init__(self, value_head):
        super().__init__()
        self.value_head = value_head

    def reward(self, segment):
        return torch.ones_like(segment.reward)


@pytest.mark.parametrize("value_head", [False, True])
@pytest.mark.parametrize("whole_episodes", [False, True])
def test_a_bonus_is_trained_on_but_counts_in_no_return_and_admits_no_episode(value_head, whole_episodes):
    model = PPO(signals={"bonus": {"class_path": Bonus, "init_args": {"value_head": value_head}}})
    data = {"env": toy_envs.Constant, "env_kwargs": {"pays": 0.0}, "replay": {"min_size": 1, "admit": "positive"}}
    data |= {"gamma": 0, "normalize_advantages": False, "whole_episodes": whole_episodes}
    train(model, Evaluation(every_steps=1, episodes=2), spy := Spy(), **SMALL | data)

    assert column(spy, "signal/bonus") == [1] * 4
    assert column(spy, "episode/return") == column(spy, "eval/return") == column(spy, "sil/stored_steps") == [0] * 4
    assert not any(isinstance(batch, ReplayBatch) for batches in spy.batches for batch in batches)
    first = spy.batches[0][0]
    torch.testing.assert_close(first.advantage, 1 - first.value)


# Slips in a plug-in


class TwoSegments(RolloutSource):
    def collect(self, actor, steps):
        return super().collect(actor, steps // 2) + super().collect(actor, steps // 2)


class WholeAction(ActionHead):
    spaces = (gym.spaces.Tuple,)

    def forward(self, features, mask):
        return None

    def sample(self, distribution, noise):
        return {"0": torch.zeros(len(noise))}


class WholeActionWithToEnv(WholeAction):
    def to_env(self, sample):
        return sample


def with_tuple_action(env):
    return gym.wrappers.TransformAction(env, lambda action: action[0], gym.spaces.Tuple([env.action_space]))


@pytest.mark.parametrize(
    ("network", "data", "message"),
    [
        ({}, {"rollout_source": TwoSegments}, "at most one Segment for each actor-critic"),
        ({"head": WholeAction}, {"wrappers": [with_tuple_action]}, "must define to_env"),
        ({"head": WholeActionWithToEnv}, {"wrappers": [with_tuple_action]}, "must sample one tensor"),
    ],
)
def test_a_plug_in_that_breaks_its_seams_rules_is_refused(network, data, message):
    with pytest.raises(BadInput, match=message):
        train(PPO(network=network), **SMALL | data)


class OwnLambda(GAE):
    gae_lambda = 0.5


def test_an_estimator_keeps_a_lambda_of_its_own():
    for estimator, expected in ((OwnLambda, 0.5), ("gae", 0.8)):
        train(model := PPO(estimator=estimator), **ONE_STEP, gae_lambda=0.8)
        assert model.estimator.gae_lambda == expected


class SumAndCount(Memory):
    """Returns its state's keys in another order than `initial_state` has."""

    def initial_state(self):
        return {"sum": torch.zeros(self.size), "count": torch.zeros(self.size)}

    def step(self, x, state):
        state = {"count": state["count"] + 1, "sum": state["sum"] + x}
        return state["sum"] / state["count"], state


def test_a_memorys_state_is_matched_by_key():
    memory, x, first = SumAndCount(1, 1), torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1), torch.zeros(3, 1, dtype=bool)
    packer = StatePacker(memory.initial_state())
    means, state = memory(x[:2], first[:2], packer.unpack(torch.zeros(1, 2)))
    last, _ = memory(x[2:], first[2:], packer.unpack(packer.pack(state)))
    assert [*means.flatten().tolist(), last.item()] == [2, 3, 5]
