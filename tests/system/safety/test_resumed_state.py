"""State outside a plug-in is restored, or the first save refuses and names it."""

import itertools
import random
from collections import deque
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from torch import nn

from lit_ppo import PPO, BadInput, RewardSignal, RolloutDataModule, load_agent
from tests import toy_envs
from tests.helpers import ROOT, TINY, assert_same_run, checkpoint, fit, make_trainer, rows, train

HERE = "tests.system.safety.test_resumed_state"


class Decays(Callback):
    epochs = 0

    def on_train_epoch_end(self, trainer, model):
        self.epochs += 1
        model.value_coef = model.value_coef * np.float64(0.5)
        model.sil.coef *= 2
        model.max_grad_norm = None if self.epochs > 2 else 0.1
        model.log("mine/epochs", float(self.epochs))
        model.log("mine/value_coef", model.value_coef)


class Draws(Callback):
    def on_train_epoch_start(self, trainer, model):
        model.log("mine/drawn", random.random() + np.random.rand() + torch.rand(()).item())


class Keeps(Callback):
    """It has a generator, a deque and a tensor that it makes late, and it freezes a layer once."""

    def __init__(self):
        self.random, self.drawn, self.has_begun = np.random.default_rng(0), deque(maxlen=3), False

    def on_train_epoch_end(self, trainer, model):
        if not self.has_begun:
            self.has_begun, self.total = True, torch.zeros(())
            model.policy.actor.layers[0].requires_grad_(False)
        self.drawn.append(self.random.random())
        self.total += sum(self.drawn)
        model.entropy_coef = self.total / 100


class OpensAFile(Callback):
    is_open = False

    def on_train_epoch_end(self, trainer, model):
        if not self.is_open:
            self.is_open, self.file = True, Path("log").open("a")  # noqa: SIM115
        self.file.write("epoch")


class CountsAndLooks(Decays):
    """Beside its count it has a file, and references to what is not its own."""

    file = None

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.file = self.file or Path("log").open("a")  # noqa: SIM115
        self.batch, self.policy, self.optimizers = batch, model.policy, {"first": trainer.optimizers[0]}


class CountsAndCopies(Decays):
    def on_train_epoch_start(self, trainer, model):
        self.teachers = getattr(self, "teachers", {"first": deepcopy(model.policy)})


class CountsAndOpens(Decays, OpensAFile):
    def on_train_epoch_start(self, trainer, model):
        OpensAFile.on_train_epoch_end(self, trainer, model)


class Levels(toy_envs.Counter):
    level = 0

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]

    def reset(self, **options):
        self.level += 1
        return super().reset(**options)

    def reward(self, action):
        return float(self.level)


class Grows(nn.Linear):
    """An encoder with a buffer that grows and a number that changes, at each update."""

    def __init__(self, space):
        super().__init__(space.shape[0], 4)
        self.register_buffer("seen", torch.zeros(0))
        self.calls = 0

    def forward(self, obs):
        if torch.is_grad_enabled() and obs.dim() > 2:
            self.calls += 1
            self.seen = torch.cat([self.seen, torch.tensor([float(self.calls)])])
        return super().forward(obs)


class Iterates(RewardSignal):
    def setup(self):
        self.weights = itertools.cycle([1, 2])

    def reward(self, segment):
        return segment.reward * next(self.weights)


@pytest.mark.parametrize(
    "options",
    [
        f"--trainer.callbacks+ {HERE}.Decays --data.replay '{{min_size: 4, admit: all}}'",
        f"--trainer.callbacks+ {HERE}.Draws",
        f"--trainer.callbacks+ {HERE}.Keeps",
        f"--trainer.callbacks+ {HERE}.OpensAFile",
        f"--trainer.callbacks+ {HERE}.CountsAndLooks",
        f"--data.env {HERE}.Levels",
        f"--data.env {HERE}.Levels --data.vectorization async",
        f"--model.network.encoder {HERE}.Grows",
    ],
)
def test_a_run_that_is_resumed_twice_equals_an_unbroken_one(options):
    options = f"{TINY} --data.total_steps 160 --evaluation.every_steps 160 {options}"
    fit(f"{options} --run_dir whole")
    for epochs in (2, 3, -1):
        fit(f"{options} --run_dir run --trainer.max_epochs {epochs}")
    assert_same_run("whole", "run")
    assert load_agent("run/checkpoints/last.ckpt", trust=True).policy.rules.deterministic


@pytest.mark.parametrize("name", ["CountsAndCopies.teachers", "CountsAndOpens.file"])
def test_a_count_that_would_come_back_without_its_object_is_refused(capsys, name):
    fit(f"{TINY} --trainer.callbacks+ {HERE}.{name.partition('.')[0]}", code=2)
    assert f"{name} could not be resumed" in capsys.readouterr().err


def test_an_envs_state_outlasts_a_resume_that_starts_new_episodes():
    options = f"{TINY} --data.env {HERE}.Levels --run_dir run --evaluation.episodes 0"
    fit(f"{options} --trainer.max_epochs 3")  # 16 episodes in each env, and the 17th has begun
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 4 --data.num_envs 1")
    assert checkpoint("run")["data"]["history"]["episodes"][-1]["return"] == 3 * 22


class Stages:
    """A batch like Isaac Lab's, whose curriculum goes by its step counter."""

    is_vector_env = True
    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs):
        self.num_envs, self.common_step_counter = num_envs, 0

    def reset(self, *, seed=None):
        return torch.zeros(self.num_envs, 1), {}

    def step(self, action):
        self.common_step_counter += 1
        ended = torch.ones(self.num_envs, dtype=bool)
        return self.reset()[0], action[:, 0], ended, ~ended, {"log": {"stage": self.common_step_counter}}


class WrappedStages(gym.Wrapper):
    def __init__(self, num_envs):
        super().__init__(type("Inner", (Stages, gym.Env), {})(num_envs))

    def reset(self, *, seed=None):
        return self.env.reset(seed=seed)


@pytest.mark.parametrize("env", ["Stages", "WrappedStages"])
def test_a_simulators_step_counter_goes_on(env):
    for epochs in (1, 2):
        fit(f"{TINY} --data.env {HERE}.{env} --run_dir run --trainer.max_epochs {epochs}")
    assert [row["env/stage"] for row in rows("run")] == [8.5, 24.5]


def hidden(num_envs):
    return gym.vector.AsyncVectorEnv([lambda: gym.wrappers.NormalizeReward(toy_envs.Counter())] * num_envs)


def test_state_inside_ones_own_async_env_is_refused(capsys):
    fit(f"{TINY} --data.env {HERE}.hidden", code=2)
    assert "set data.vectorization to async" in capsys.readouterr().err


def test_a_new_setting_wins_over_what_a_callback_had_made_of_the_old_one():
    fit(f"{TINY} --trainer.callbacks+ {HERE}.Decays --run_dir run --trainer.max_epochs 2")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 3 --model.value_coef 8")
    assert [row["mine/value_coef"] for row in rows("run")] == [0.25, 0.125, 4]


def test_the_first_save_refuses_and_the_weights_alone_can_still_be_saved(capsys):
    fit(f"{TINY} --model.signals.mine {HERE}.Iterates --run_dir run", code=2)
    assert "Iterates.weights" in capsys.readouterr().err and len(rows("run")) == 1
    trainer = train(PPO(signals={"mine": Iterates}), rollout_steps=4, total_steps=1)
    with pytest.raises(BadInput, match=r"Iterates\.weights"):
        trainer.save_checkpoint("a.ckpt")
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    assert load_agent("a.ckpt").act(np.zeros(4)) in (0, 1)


def test_a_format_1_run_keeps_its_loss_under_a_plain_trainer_unless_the_command_changes_it():
    old = ROOT / "tests/fixtures/format1_replay.ckpt"
    saved, path = torch.load(old), old
    for epochs in (3, 4):
        model = PPO(**saved["hyper_parameters"])
        data = RolloutDataModule(**saved["datamodule_hyper_parameters"])
        (trainer := make_trainer(max_epochs=epochs)).fit(model, datamodule=data, ckpt_path=path)
        assert not model.sil.normalize
        trainer.save_checkpoint(path := Path("new.ckpt"))
    fit(f"--ckpt_path {old} --run_dir kept --trainer.max_epochs 3")
    fit(f"--ckpt_path {old} --run_dir changed --trainer.max_epochs 3 --model.sil.normalize true")
    assert rows("kept")[0]["loss/sil"] != rows("changed")[0]["loss/sil"]
