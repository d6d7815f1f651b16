"""When a run is compiled, and what keeps a part eager. No graph is built here."""

import shutil

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint, Timer

from lit_ppo import PPO
from lit_ppo.features.muon import Muon
from lit_ppo.runs.compiling import obstacles, parts
from tests.compiled import needs_a_compiler
from tests.helpers import ROOT, Spy, assert_equal, train

pytestmark = needs_a_compiler

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 2, "num_minibatches": 2, "total_steps": 32}


@pytest.fixture
def tried(monkeypatch):
    """The names of the functions that a run tries to compile. Each try fails."""
    names = []

    def refuse(function, *_):
        names.append(function.__name__)
        raise RuntimeError("Not today.")

    monkeypatch.setattr(parts, "Trace", refuse)
    return names


@pytest.mark.parametrize(
    ("compile", "total_steps", "is_compiled"),
    [("auto", 32, False), ("auto", 10**7, True), (True, 32, True), (False, 10**7, False)],
)
def test_auto_goes_by_the_length_of_the_run(compile, total_steps, is_compiled, tried):
    train(PPO(compile=compile), trainer={"max_epochs": 1}, **SMALL | {"total_steps": total_steps})
    assert ("gradient_steps" in tried) == is_compiled


@pytest.mark.parametrize("data", [{}, {"num_minibatches": 3}, {"replay": {"min_size": 1, "batch_size": 4}}])
def test_a_run_whose_compiling_fails_is_the_eager_run_bit_for_bit(data, tried, caplog):
    found = []
    for compile in (True, False):
        torch.manual_seed(0)
        model = PPO(compile=compile, ewma={}, schedules={"learning_rate": "adaptive_kl"})
        trainer = train(model, env_kwargs={"max_episode_steps": 3}, **SMALL | data)
        logged = {name: value for name, value in trainer.callback_metrics.items() if not name.startswith("time/")}
        found.append((model.state_dict(), trainer.global_step, logged))
    assert_equal(*found)
    assert caplog.text.count("Not today.") == len(tried) == 3 + ("replay" in data)


def test_without_a_compiler_one_line_says_so(tried, caplog, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    train(PPO(compile=True), **SMALL)
    (warning,) = [message for message in caplog.messages if "eagerly" in message]
    assert "no-such-compiler" in warning and not tried


class AfterBackward(PPO):
    def on_after_backward(self):
        pass


class OwnStep(PPO):
    def apply_gradients(self):
        super().apply_gradients()


class Hooks(Callback):
    def __init__(self, register):
        self.register = register

    def on_train_start(self, trainer, module):
        self.register(module)


def each_step(named):
    optimizer = torch.optim.Adam([weight for _, weight in named])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class OwnRule(Muon):
    def step(self, closure=None):
        return closure()


def nothing(*_):
    pass


@pytest.mark.parametrize(
    ("model", "callback", "trainer", "words"),
    [
        (AfterBackward, None, {}, "AfterBackward.on_after_backward"),
        (OwnStep, None, {}, "OwnStep.apply_gradients"),
        ({}, Spy(), {}, "Spy.on_train_batch_start"),
        ({}, ModelCheckpoint(every_n_train_steps=3), {"enable_checkpointing": True}, "ModelCheckpoint"),
        ({}, Hooks(lambda model: model.policy.value_head.register_forward_hook(nothing)), {}, "policy.value_head"),
        ({}, Hooks(lambda model: next(model.parameters()).register_hook(nothing)), {}, "a weight has a hook"),
        ({}, Hooks(lambda model: model.trainer.optimizers[0].register_step_post_hook(nothing)), {}, "optimiser has"),
        ({}, Hooks(lambda model: setattr(model.optimization, "clip", nothing)), {}, "Update.clip"),
        ({"optimizer": "SGD"}, None, {}, "SGD"),
        ({"optimizer": OwnRule}, None, {}, "OwnRule.step"),
        ({"optimizer": {"init_args": {"amsgrad": True}}}, None, {}, "amsgrad"),
        ({"optimizer": each_step}, None, {}, "scheduler"),
        ({}, None, {"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        ({}, None, {"gradient_clip_val": 1}, "gradient_clip_val"),
        ({}, None, {"max_steps": 3}, "max_steps"),
        ({}, None, {"limit_train_batches": 1}, "limit_train_batches"),
    ],
)
def test_what_needs_each_step_keeps_the_updates_eager_and_is_named(model, callback, trainer, words, tried, caplog):
    model = PPO(compile=True, **model) if isinstance(model, dict) else model(compile=True)
    train(model, *filter(None, [callback]), trainer=trainer, **SMALL)
    (warning,) = [message for message in caplog.messages if "the updates to run eagerly" in message]
    assert words in warning and "gradient_steps" not in tried


def test_an_edit_to_the_code_that_the_loop_stands_in_for_keeps_the_updates_eager(tmp_path, monkeypatch):
    assert obstacles.of_edited_source() == ""
    for name in ("module.py", "update.py"):
        shutil.copy(ROOT / "src/lit_ppo" / name, tmp_path)
    monkeypatch.setattr(obstacles, "PACKAGE", tmp_path)
    update = tmp_path / "update.py"
    update.write_text(update.read_text().replace("self.accumulated += 1", "self.accumulated += 1  # a comment"))
    assert obstacles.of_edited_source() == ""
    update.write_text(update.read_text().replace("gradient.mul_(factor)", "gradient.mul_(factor**2)"))
    assert "Update in update.py" in obstacles.of_edited_source()


def test_lightnings_own_onlookers_do_not(tried):
    trainer = {"enable_checkpointing": True, "enable_progress_bar": True, "logger": True}
    train(PPO(compile=True), Timer("01:00:00:00"), LearningRateMonitor(), trainer=trainer, **SMALL)
    assert "gradient_steps" in tried


def test_a_games_rollouts_are_compiled_once_their_size_has_lasted(tried):
    epochs = []

    class Count(Callback):
        def on_train_epoch_end(self, trainer, module):
            epochs.append("gradient_steps" in tried)

    train(PPO(compile=True), Count(), env="tests.toy_games.Higher", **SMALL | {"total_steps": 16 * 24})
    assert not any(epochs[:7]) and epochs[-1]
