"""Every feature trains, resumes and is evaluated on `tests/second_device.py`, and on a GPU if there is one."""

import shutil
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode
from pytorch_lightning import Callback

from lit_ppo import PPO, RolloutDataModule
from tests import toy_envs, toy_simulators
from tests.forks import on_ranks
from tests.helpers import GPU, ROOT, TINY, assert_same_run, checkpoint, cli, fit, make_trainer, rows
from tests.integration.cli import test_resume
from tests.integration.envs.test_arrays import Tensors
from tests.system.cli.test_resume import ATTENTION, BRAWL, CREW, SCENES, STAIRS

STEPS = 8  # in a rollout
SHORT = f"{TINY} --data.rollout_steps {STEPS} --data.total_steps 48 --data.passes 1 --checkpoint.every_seconds 0"
LAST_ONLY = "--evaluation.every_steps 1000 --evaluation.max_steps 7"
REPLAY = "--data.replay '{capacity: 20, min_size: 1, batch_size: 8, updates: 2, admit: all}'"
EVERYTHING = f"{test_resume.EVERYTHING} --model.target_kl null"  # these runs make one pass
COSTS = "--data.wrappers lit_ppo.envs.wrappers.PayForPosition"
CARTPOLE = "--data.env CartPole-v1 --data.env_kwargs.max_episode_steps 7"
PENDULUM = "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 7"
SPACES = f"--data.env {__name__}.every_space"
# A new feature adds a row, with the most times that the host may wait for the device in an epoch. Each env step copies
# an observation, two flags and an action, which makes 32. The rest is once a rollout, and none is in a PPO step.
FEATURES = {
    "plain": (CARTPOLE, 75),
    "many minibatches": (f"{CARTPOLE} --data.minibatch_size 1", 75),
    "every space": (f"{SPACES} --data.critic_keys [wide]", 145),
    "images": ("--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [3,12,12]", 75),
    "lstm": (f"{CARTPOLE} --config overlays/lstm --model.network.memory_layers 2 --data.chunk_length 5", 80),
    "attention": (f"{CARTPOLE} {ATTENTION} --data.chunk_length 5", 80),
    "attention with everything": (f"{EVERYTHING} {REPLAY} {CARTPOLE} {COSTS} {ATTENTION}", 250),
    "sets and graphs": (SCENES, 300),
    "tensor env": (f"{STAIRS} --config overlays/gru", 90),
    "self-imitation": (f"{CARTPOLE} {REPLAY}", 110),
    "count bonus": (f"{CARTPOLE} --config overlays/explore --config overlays/gru {REPLAY}", 145),
    "rnd": (f"{SPACES} --model.signals.rnd rnd", 170),
    "ranked replay": (f"{CARTPOLE} {REPLAY} --data.replay.admit ranked", 125),
    "demonstrations": (f"{CARTPOLE} {REPLAY} --config overlays/gru --data.demonstrations demos", 200),
    "everything": (f"{EVERYTHING} {REPLAY} {SPACES}", 380),
    "bf16": (f"{CARTPOLE} --trainer.precision bf16-mixed", 75),
    "mappo": (f"{EVERYTHING} {REPLAY} {CREW} --data.multi_agent.method mappo", 850),
    "happo": (f"{CREW} {REPLAY} --data.multi_agent.method happo", 520),
    "turns": (f"{BRAWL} {REPLAY} --config overlays/gru", 420),
    "beta head": (f"{PENDULUM} --model.network.head beta", 75),
    "squashed head": (f"{PENDULUM} --model.network.head squashed", 75),
    "gsde head": (f"{PENDULUM} --model.network.head gsde", 80),
    "bins head and muon": (f"{PENDULUM} --model.network.head bins --model.optimizer muon", 80),
    "adaptive rate and own critic": (f"{PENDULUM} --config overlays/robot --model.network.critic.memory gru", 80),
    "symmetry": (f"{PENDULUM} --model.extra_losses.symmetry '{{observation: torch.neg, action: torch.neg}}'", 75),
    "distillation": (f"{PENDULUM} --model.extra_losses.distill.teacher teacher/checkpoints/last.ckpt", 75),
    "own head": ("--config own_head.yaml", 75),
    "own memory": ("--config own_memory.yaml", 120),
    "own signal": ("--config own_signal.yaml", 100),
    "own estimator and schedule": ("--config own_estimator.yaml --config own_schedule.yaml", 75),
    "own loss and optimiser": ("--config next_observation.yaml --config own_optimizer.yaml", 75),
    "own sources": (
        "--config phasic.yaml --data.batch_sources.phasic.init_args.every 2 --config curriculum.yaml",
        220,
    ),
}
DEVICES = pytest.mark.parametrize("device", ["second", GPU])
ON = {
    "cpu": "--trainer.accelerator cpu --trainer.strategy auto",
    "second": "--trainer.accelerator second --trainer.strategy second",
    "gpu": "--trainer.accelerator gpu --trainer.deterministic true",
}


def every_space():
    seen = Dict(
        wide=Box(-1, 1, (2,), np.float64), choice=Discrete(3), choices=MultiDiscrete([2, 3]), bits=MultiBinary(2)
    )
    actions = Dict(wide=Box(-1, 2, (2,), np.float64), choice=Discrete(3), choices=MultiDiscrete([2, 3]))
    return toy_envs.Picky("info", seen, actions)


class Waits(Callback):
    """Counts the host's waits in the second epoch, which has no start-up or evaluation."""

    counted = Counter()  # noqa: RUF012

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.stop = watch(module.device)

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 1:
            Waits.counted = self.stop()


class CopyRun(Callback):
    """Leaves in `run` what a kill in the third epoch would leave."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2 and not Path("run").exists():
            shutil.copytree("whole", "run")


def watch(device):
    """Start counting, and return the function that stops and gives the counts by line."""
    if device.type != "cuda":
        from tests.second_device import waits

        waits.clear()
        return waits.copy
    caught = (catching := warnings.catch_warnings(record=True, action="always")).__enter__()
    torch.cuda.set_sync_debug_mode("warn")

    def stop():
        torch.cuda.set_sync_debug_mode("default")
        catching.__exit__()
        return Counter(f"{own.filename}:{own.lineno}" for own in caught if "synchronizing" in str(own.message))

    return stop


def in_a_process(device, function, *arguments):
    return on_ranks(1, with_device, device, function, arguments)


def with_device(device, function, arguments):
    if device == "second":
        import tests.second_device  # noqa: F401
    torch.set_num_threads(1)
    function(device, *arguments)


def train_and_resume(device, options, most_waits):
    for folder in ("whole", "run"):
        fit(f"{options} {ON[device]} --trainer.callbacks [{__name__}.Waits,{__name__}.CopyRun] --run_dir {folder}")
    print(Waits.counted.total(), "waits:", Waits.counted)
    assert 0 < Waits.counted.total() <= most_waits


@DEVICES
@pytest.mark.parametrize(("features", "most_waits"), FEATURES.values(), ids=FEATURES)
def test_a_feature_trains_as_on_the_cpu_and_resumes_exactly_with_few_waits(device, features, most_waits):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    if "teacher" in features:
        fit(f"{PENDULUM} {SHORT} --config overlays/gru --run_dir teacher")
    if "demos" in features:
        fit(f"{CARTPOLE} {SHORT} --run_dir teacher")
        cli("test --ckpt_path teacher/checkpoints/last.ckpt --episodes 2 --record demos")
    options = f"{features} {SHORT} {LAST_ONLY}"
    in_a_process(device, train_and_resume, options, most_waits)
    assert_same_run("whole", "run")
    assert "eval/return" in rows("run")[-1]

    fit(f"{options} --run_dir cpu --trainer.max_epochs 1")
    rounding = 0.05 if "bf16" in features else 2e-3
    assert rows("run")[0] == pytest.approx(rows("cpu")[0], rel=rounding, abs=rounding)
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 1 --max_steps 5")  # where the device is not


def move_between_devices(device, options):
    if device == "second":
        from tests.second_device import backend

        backend.has_float64 = False
    for epochs, place in enumerate(["cpu", "cpu", device, "cpu"], start=1):
        fit(f"{options} {ON[place].removesuffix('--trainer.deterministic true')} --trainer.max_epochs {epochs}")


@DEVICES
def test_a_run_with_float64_moves_to_a_device_and_back_with_its_queue_and_replay(device):
    options = f"{SHORT} {EVERYTHING} {REPLAY} {SPACES} {LAST_ONLY} --data.total_steps 64"
    said = in_a_process(device, move_between_devices, f"{options} --run_dir run")
    fit(f"{options} --run_dir cpu")
    assert "not exact" not in said and "empty" not in said
    for row, expected in zip(rows("run"), rows("cpu"), strict=True):
        assert row == pytest.approx(expected, rel=2e-3, abs=2e-3)
    assert checkpoint("run")["data"]["ranks"][0]["queue"]["buffers"]["_extra_state"]["ready"]


def train_a_simulator(device, mode):
    def make():
        envs = toy_envs.vector(mode, 2, toy_envs.Picky)
        return Tensors(envs, "cuda" if device == "gpu" else "second:0")

    torch.manual_seed(0)
    model, data = (
        PPO(network={"memory": "gru"}),
        RolloutDataModule(make, rollout_steps=STEPS, total_steps=48, passes=1, num_minibatches=2),
    )
    trainer = make_trainer(Waits(), accelerator=device, strategy="auto" if device == "gpu" else device)
    trainer.fit(model, datamodule=data)
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    print(Waits.counted.total(), "waits:", Waits.counted)
    assert 0 < Waits.counted.total() <= 220  # 80 or so are the toy's own, which steps on the CPU
    assert scores["test/return"] > 0 and model.agent().act(np.zeros(2), {"action_mask": [0, 0, 1, 0]}) == 1


@DEVICES
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP], ids=str)
def test_an_env_of_the_devices_tensors_trains_and_is_tested_by_a_plain_trainer(device, mode):
    in_a_process(device, train_a_simulator, mode)


def train_a_convention(device, name):
    place, scores = "cuda" if device == "gpu" else "second:0", []
    for accelerator, env_device in ((device, place), ("cpu", "cpu")):
        torch.manual_seed(0)
        sizes = {"num_envs": 4, "rollout_steps": STEPS, "total_steps": 96, "passes": 1, "num_minibatches": 2}
        data = RolloutDataModule(getattr(toy_simulators, name), {"device": env_device}, **sizes)
        callbacks = [] if accelerator == "cpu" else [Waits()]
        trainer = make_trainer(
            *callbacks, accelerator=accelerator, strategy=device if accelerator == "second" else "auto"
        )
        trainer.fit(PPO(), datamodule=data)
        scores.append([trainer.callback_metrics[key].item() for key in ("episode/return", "loss/value", "env/level")])
    print(Waits.counted.total(), "waits:", Waits.counted)
    assert 0 < Waits.counted.total() <= 100
    assert scores[0] == pytest.approx(scores[1], rel=2e-3)


@DEVICES
@pytest.mark.parametrize("name", ["LeggedGym", "IsaacLab", "ManiSkill"])
def test_a_simulator_on_the_device_trains_as_on_the_cpu(device, name):
    in_a_process(device, train_a_convention, name)
