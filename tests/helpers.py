import csv
import math
import os
import pty
import shlex
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback, Trainer

from lit_ppo import PPO, NetworkConfig, RolloutDataModule
from lit_ppo.algorithms.targets import TargetConfig
from lit_ppo.cli import main
from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.config import PolicyConfig
from lit_ppo.rollout.plan import Plan
from lit_ppo.types import Step

ROOT = Path(__file__).parents[1]
# `is_available` would start CUDA, and the processes that `tests/forks.py` forks could then not use it.
GPU = pytest.param("gpu", marks=pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU"))
# 32 steps an epoch on each rank.
TINY = (
    "--data.num_envs 2 --data.rollout_steps 16 --data.passes 2 --data.num_minibatches 2 --data.total_steps 320 "
    "--model.network.hidden_sizes [8] --evaluation.episodes 2 --evaluation.max_steps 1000 --wandb.mode disabled "
    "--trainer.accelerator cpu"
)


def make_trainer(*callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**{"max_epochs": -1, "accelerator": "cpu", "devices": 1, **quiet, **options}, callbacks=[*callbacks])


def train(model=None, *callbacks, trainer=None, **data):
    """Fit with a plain Trainer, and return it."""
    trainer = make_trainer(*callbacks, **(trainer or {}))
    trainer.fit(model or PPO(), datamodule=RolloutDataModule(**data))
    return trainer


class Spy(Callback):
    """Keeps each epoch's batches and metrics."""

    def __init__(self):
        self.batches, self.rows = [], []

    def on_train_epoch_start(self, trainer, module):
        self.batches.append([])
        if trainer.current_epoch:
            self.on_train_end(trainer, module)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches[-1].append(batch)

    def on_train_end(self, trainer, module):
        self.rows.append({name: value.item() for name, value in trainer.callback_metrics.items()})


def make_policy(env, normalize_values=False, critic_keys=(), **network):
    spec = Spec(env.observation_space, env.action_space).hiding(critic_keys)
    return ActorCritic(spec, PolicyConfig(NetworkConfig(**network), True, normalize_values))


def attach(plugin, name, policy):
    plugin.attach(name, policy)
    return plugin


def plan_of(**targets):
    return Plan(math.inf, 1, 1, 1, TargetConfig(**targets))


def step_of(obs):
    obs = torch.as_tensor(obs, dtype=torch.float32)
    return Step({"obs": obs}, torch.zeros(obs.shape[:-1], dtype=bool), torch.ones(obs.shape[:-1], dtype=bool))


def fit(arguments, code=0):
    """The command, in this process."""
    cli(f"fit {arguments}", code)


def cli(arguments, code=0, trusts_the_tests=True):
    """Any command, in this process. The tests' envs are outside its working directory, so opening them needs trust."""
    words = shlex.split(arguments)
    needs_trust = trusts_the_tests and words[:1] in (["test"], ["export"])
    assert main(words + ["--trust"] * needs_trust) == code


def command(arguments):
    return [sys.executable, "-m", "lit_ppo", "fit", *shlex.split(arguments)]


def run(arguments, code=0, **options):
    """The command, or a list of words, in a new process. Returns all that it printed."""
    words = command(arguments) if isinstance(arguments, str) else arguments
    # A new process gets a W&B service of its own, as a user's would.
    options["env"] = {key: value for key, value in options.get("env", os.environ).items() if key != "WANDB_SERVICE"}
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300, **options)
    assert result.returncode == code, result.stdout
    return result.stdout


def refusal(capsys, arguments, command="fit"):
    """The message of a command that must be refused briefly, leaving nothing behind."""
    before = set(Path().rglob("*"))
    capsys.readouterr()
    cli(f"{command} {arguments}", code=2)
    message = capsys.readouterr().err
    assert len(message.splitlines()) <= 6 and "Traceback" not in message
    assert {path for path in set(Path().rglob("*")) - before if "__pycache__" not in path.parts} == set()
    return message


def checkpoint(folder, name="last"):
    return torch.load(Path(folder, "checkpoints", f"{name}.ckpt"), weights_only=True)


def rows(folder, timing=False):
    with Path(folder, "metrics.csv").open() as file:
        return [
            {name: float(cell) for name, cell in row.items() if cell and (timing or not name.startswith("time/"))}
            for row in csv.DictReader(file)
        ]


def as_numbers(tree):
    """torch cannot compare text, such as a step's team, so it becomes bytes."""
    if isinstance(tree, dict):
        return {key: as_numbers(node) for key, node in tree.items()}
    if isinstance(tree, tuple | list):
        return [as_numbers(node) for node in tree]
    return list(tree.encode()) if isinstance(tree, str) else tree


def assert_equal(a, b):
    torch.testing.assert_close(as_numbers(a), as_numbers(b), rtol=0, atol=0)


def assert_same_run(a, b):
    assert rows(a) == rows(b)
    for name in ("last", "best"):
        first, second = checkpoint(a, name), checkpoint(b, name)
        assert_equal(first["state_dict"], second["state_dict"])
        assert_equal(first["optimizer_states"][0]["state"], second["optimizer_states"][0]["state"])
        assert (first["epoch"], first["global_step"]) == (second["epoch"], second["global_step"])


def wandb_records(path):
    """A `.wandb` file is a 7-byte header, then 32 KiB blocks of chunks; chunk types 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(pending)
            pending = b""


def shown_on_a_terminal(words):
    """Run the command, and return all that it wrote. A terminal holds only a few kB, so it is read as it fills."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    screen = bytearray()

    def read_to_the_end():
        with suppress(OSError):  # on Linux, this is how a terminal's output ends
            while chunk := os.read(ours, 4096):
                screen.extend(chunk)
        os.close(ours)

    reader = threading.Thread(target=read_to_the_end, daemon=True)
    reader.start()
    process = subprocess.run(words, stdout=theirs, stderr=theirs, check=False, timeout=300)
    os.close(theirs)
    reader.join()
    assert process.returncode == 0, screen.decode()
    return screen.decode()
