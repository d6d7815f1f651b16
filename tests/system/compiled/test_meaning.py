"""Compiling never changes what the code means: an edit is in the graph, or its part is eager and the run says why."""

import random
from copy import deepcopy

import pytest
import torch
from pytorch_lightning import Callback

from lit_ppo import PPO, Proximal, Schedule, UpdateRule
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.heads import GaussianHead
from lit_ppo.runs.compiling.traced_update import TracedUpdate
from tests import toy_envs
from tests.compiled import fit_without_cpp, needs_a_compiler, tracing_only
from tests.helpers import TINY, train
from tests.toy_tensor_envs import Stairs

pytestmark = needs_a_compiler

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 2, "num_minibatches": 2, "total_steps": 64, "env": toy_envs.Aim}
LINEAR = {"hidden_sizes": [], "shared": True}


def compare(caplog, model_class=PPO, callback=Callback, model=None, **data):
    """Train compiled and eagerly, and check that the weights agree. Return the warnings."""
    found = []
    for compile in (True, False):
        torch.manual_seed(0)
        learner = model_class(**{"compile": compile, "learning_rate": 0.01, "network": LINEAR} | (model or {}))
        with tracing_only():
            trainer = train(learner, callback(), **SMALL | data)
        found.append((learner.state_dict(), trainer.global_step, trainer.callback_metrics["loss/total"]))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    return [message for message in caplog.messages if "eagerly" in message]


class Branching(PPO):
    def ppo_loss(self, batch):
        return super().ppo_loss(batch) * (2 if batch.advantage.sum() > 0 else 1)


class Counting(PPO):
    calls = 0

    def ppo_loss(self, batch):
        self.calls += 1
        return super().ppo_loss(batch) * (-1 if self.calls > 6 else 1)


class ReadingTheStep(PPO):
    def on_fit_start(self):
        self.progress = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total

    def ppo_loss(self, batch):
        return super().ppo_loss(batch) * (-1 if self.progress.completed > 2 else 1)


class KeepingWeights(PPO):
    def on_fit_start(self):
        self.kept = list(self.parameters())

    def ppo_loss(self, batch):
        return super().ppo_loss(batch) + 1e-4 * sum(weight.square().sum() for weight in self.kept)


class Drawing(PPO):
    def ppo_loss(self, batch):
        return super().ppo_loss(batch) * (1 + 1e-4 * random.random())


class CountingHead(GaussianHead):
    calls = 0

    def sample(self, distribution, noise):
        self.calls += 1
        return super().sample(distribution, -noise if self.calls > 12 else noise)


class BranchingEnv(Stairs):
    def observe(self, state):
        return state if state["stair"].any() else dict(state)


class CountingEnv(Stairs):
    def __init__(self):
        super().__init__()
        self.calls = [torch.zeros(())]

    def step(self, state, action, noise):
        state, reward, *rest = super().step(state, action, noise)
        return state, reward * self.calls[0].add_(1).cos(), *rest


class Summing(Proximal):
    def __init__(self):
        super().__init__()
        self.steps = torch.zeros(())

    def after_step(self, stepped):
        self.steps.add_(1)


class ReadingTheLastRow(PPO):
    def ppo_loss(self, batch):
        return super().ppo_loss(batch) * (1 - 3 * self.epoch_log.row.get("loss/value", 0))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"model_class": Branching}, ["the updates", "ppo_loss", "test_meaning.py", "batch.advantage.sum() > 0"]),
        ({"model_class": ReadingTheLastRow}, ["the updates", "keeps changing"]),
        ({"model": {"proximal": Summing}}, ["the updates"]),
        ({"env": CountingEnv}, ["the rollout", "register_buffer"]),
        ({"model_class": Counting}, ["the updates", "self.calls"]),
        ({"model_class": ReadingTheStep}, ["the updates", "keeps changing"]),
        ({"model_class": KeepingWeights}, ["the updates", "outside its module"]),
        ({"model_class": Drawing}, ["the updates"]),
        ({"model": {"network": LINEAR | {"head": CountingHead}}}, ["acting", "calls"]),
        ({"env": BranchingEnv}, ["the rollout", "observe", "test_meaning.py"]),
    ],
)
def test_code_that_a_graph_would_change_runs_eagerly_and_is_named_once(edit, words, caplog):
    (warning,) = compare(caplog, **edit)
    assert all(word in warning for word in words) and "\n" not in warning


def test_a_loop_that_disagrees_with_the_eager_steps_is_not_used(caplog, monkeypatch):
    monkeypatch.setattr(TracedUpdate, "step", lambda self: set())
    (warning,) = compare(caplog)
    assert "other results" in warning


@pytest.mark.parametrize("env", [Stairs, toy_envs.Aim])
def test_an_edit_to_acting_and_to_the_loss_takes_effect_when_a_callback_switches_it_on(env, monkeypatch, caplog):
    act, ppo_loss = ActorCritic.act, PPO.ppo_loss

    def edited_act(self, step, memory, noise=None):
        return act(self, step, memory, {name: -part if self.is_edited else part for name, part in noise.items()})

    class Switch(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.policy.is_edited = trainer.current_epoch >= 2

    monkeypatch.setattr(ActorCritic, "act", edited_act)
    monkeypatch.setattr(PPO, "ppo_loss", lambda self, batch: ppo_loss(self, batch) * (-1) ** self.policy.is_edited)
    assert compare(caplog, callback=Switch, env=env) == []


def test_a_method_that_is_replaced_in_mid_run_takes_effect(caplog, monkeypatch):
    surrogate, sample = PPO.surrogate, GaussianHead.sample

    class Replace(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                module.surrogate = lambda *given: -surrogate(module, *given)
                monkeypatch.setattr(GaussianHead, "sample", lambda self, part, noise: sample(self, part, -noise))

        def on_train_end(self, trainer, module):
            monkeypatch.undo()

    compare(caplog, callback=Replace)


def test_an_edit_to_the_gradients_in_the_source_of_ppo_is_in_the_loop(caplog, monkeypatch):
    apply_gradients = PPO.apply_gradients

    def edited(self):
        if self.is_edited:
            for weight in self.policy.parameters():
                weight.grad.neg_()
        apply_gradients(self)

    class Switch(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.is_edited = trainer.current_epoch >= 2

    edited.__module__ = PPO.__module__
    monkeypatch.setattr(PPO, "apply_gradients", edited)
    assert compare(caplog, callback=Switch, total_steps=48) == []


class Target(Proximal):
    def setup(self):
        self.slow = deepcopy(self.policy.value_head).requires_grad_(False)

    @torch.no_grad()
    def after_step(self, stepped):
        for slow, fast in zip(self.slow.parameters(), self.policy.value_head.parameters(), strict=True):
            slow.lerp_(fast, 0.5)


def test_a_target_network_follows_in_the_loop(caplog):
    assert compare(caplog, model={"proximal": Target}) == []


@pytest.mark.parametrize("optimizer", ["Adam", "muon"])
def test_a_callback_may_reset_the_optimiser(optimizer, caplog):
    class Reset(Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.optimizers[0].state.clear()

    assert compare(caplog, callback=Reset, model={"optimizer": optimizer}) == []


class Momentum(UpdateRule):
    state_names = ("velocity",)

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "decay": 0.5})

    @staticmethod
    def update(weight, gradient, state, group):
        weight.sub_(group["lr"] * state["velocity"].mul_(group["decay"]).add_(gradient))


def test_an_update_rule_of_your_own_is_compiled_and_follows_a_change_to_its_settings(caplog):
    class Change(Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.optimizers[0].param_groups[0]["decay"] = 0.5 if trainer.current_epoch < 2 else 0.9

    assert compare(caplog, callback=Change, model={"optimizer": Momentum}) == []


def test_a_frozen_weight_stays_and_trains_once_a_callback_thaws_it(caplog):
    class Thaw(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.policy.value_head.requires_grad_(trainer.current_epoch >= 2)

    assert compare(caplog, callback=Thaw) == []


class Shrinking(Schedule):
    interval = "step"
    factor = 1.0

    def observe(self, stats):
        self.factor *= 0.5 + min(stats["loss/value"], 0.4)

    def forward(self, initial, progress):
        return initial * self.factor


def test_a_schedule_that_observes_each_step_and_groups_with_weight_decay_are_followed(caplog):
    def optimizers(named):
        first, *rest = (weight for _, weight in named)
        groups = [{"params": rest[:2], "weight_decay": 0.5}, {"params": rest[2:], "lr": 0.03, "betas": (0.5, 0.6)}]
        return [torch.optim.AdamW([first], 0.02, weight_decay=2), torch.optim.Adam(groups, 0.01)]

    assert compare(caplog, model={"optimizer": optimizers, "schedules": {"value_coef": Shrinking}}) == []


class RaisesTheWeight(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.value_coef = 1.0 + trainer.current_epoch


def test_a_number_that_changes_at_each_epoch_ends_the_compiling_and_a_resume_knows(capsys):
    options = f"{TINY} --model.network.hidden_sizes [] --model.compile true --data.total_steps 192"
    options += " --trainer.callbacks+ tests.system.compiled.test_meaning.RaisesTheWeight"
    fit_without_cpp(f"{options} --run_dir run --trainer.max_epochs 2")
    fit_without_cpp("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 4")
    said = "".join(capsys.readouterr())
    assert said.count("Compiling the updates") == 3 and "keeps changing" in said
    fit_without_cpp("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    said = "".join(capsys.readouterr())
    assert "Compiling the updates" not in said and "keeps changing" in said


def test_resuming_often_does_not_end_the_compiling(capsys):
    options = f"{TINY} --model.network.hidden_sizes [] --model.compile true --data.total_steps 192 --run_dir run"
    for epochs in range(1, 5):
        fit_without_cpp(f"{options} --trainer.max_epochs {epochs}")
    said = "".join(capsys.readouterr())
    assert said.count("Compiling the updates") == 4 and "eagerly" not in said
