"""The same command goes on once a fault of the machine is over, and others' rules are kept."""

import os
import re
from pathlib import Path

import minari
import pytest
import yaml

from lit_ppo.tools.hub import Card, _metadata
from tests.forks import Process, free_port
from tests.helpers import TINY, cli, fit, refusal, rows
from tests.mock_wandb import connected

SHORT = f"{TINY} --data.total_steps 64"
TUNE = f"tune {SHORT} --finalists 1 --fresh_seeds 1 --output out"
FAULTY = """
import errno, os, sys, gymnasium as gym
def make(where):
    def pay(reward):
        if os.path.exists("fault") and any(where in word for word in sys.orig_argv if word.startswith("--run_dir")):
            raise OSError(getattr(errno, open("fault").read()), "for now")
        return reward
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), pay)
"""


def states():
    return [line.split(",")[1] for line in Path("out/trials.csv").read_text().splitlines()[1:]]


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_journal_with_half_a_record(is_joined):
    cli(f"{TUNE} --trials 1")
    lines = Path("out/study.log").read_bytes().splitlines(keepends=True)
    lines.insert(-1 if is_joined else len(lines), lines[-1][:7] if is_joined else lines[-1][:40])
    Path("out/study.log").write_bytes(b"".join(lines))
    cli(f"{TUNE} --trials 2")
    assert states() == ["complete"] * 2


@pytest.mark.parametrize(
    ("fault", "where"), [("ENOSPC", "trials/1"), ("EDQUOT", "finalists"), ("ECONNREFUSED", "trials")]
)
def test_a_fault_that_passes_fails_no_trial(fault, where, capsys):
    Path("faulty.py").write_text(FAULTY)
    Path("fault").write_text(fault)
    tune = f"{TUNE} --trials 2 --data.env faulty.make --data.env_kwargs.where {where}"
    cli(tune, code=1)
    assert "run the command again" in capsys.readouterr().err and not Path("out/best.yaml").exists()
    Path("fault").unlink()
    cli(tune)
    assert states() == ["complete"] * 2 and Path("out/best.yaml").exists()


@pytest.fixture
def server():
    os.environ.update(WANDB_INIT_TIMEOUT="3", WANDB_FINISH_TIMEOUT="20")
    with connected() as own:
        yield own


def test_training_goes_on_while_wandb_is_down_and_sync_sends_it_later(server, capsys):
    server.is_down = True
    fit(f"{SHORT} --wandb.mode online --run_dir run")
    assert len(rows("run")) == 2 and "lit_ppo sync run" in capsys.readouterr().out
    server.is_down = False
    cli("sync run")
    assert [len(own.history) for own in server.runs.values()] == [2]


@pytest.mark.parametrize("command", ["sync run", f"fit {SHORT} --wandb.mode online --run_dir run"])
def test_a_run_that_was_deleted_in_wandb_is_sent_again(server, command):
    fit(f"{SHORT} --wandb.mode online --run_dir run --trainer.max_epochs 1")
    server.deleted.add(server.runs.popitem()[0])
    cli(command)
    assert [len(own.history) for own in server.runs.values()] == [len(rows("run"))]


@pytest.mark.parametrize("env", ["envpool:CartPole-v1", "gymnasium:phys2d/CartPole-v1 ", "ALE/Pong-v5", "mé.Env"])
def test_the_hub_accepts_a_cards_dataset(env):
    card = yaml.safe_load(_metadata(Card(env, "", [1.0], False, [])))
    dataset = card["model-index"][0]["results"][0]["dataset"]
    assert re.fullmatch(r"(?:[\w-]+/)?[\w.-]+", dataset["type"], re.ASCII) and dataset["name"] == env


def test_minari_lists_and_loads_a_recording_in_a_namespace(capsys):
    os.environ["MINARI_DATASETS_PATH"] = str(Path("datasets").absolute())
    fit(f"{SHORT} --run_dir run")
    record = "--ckpt_path run/checkpoints/last.ckpt --episodes 2 --record datasets"
    cli(f"test {record}/lab/cartpole/mine-v1")
    assert list(minari.list_local_datasets()) == ["lab/cartpole/mine-v1"]
    assert len(minari.load_dataset("lab/cartpole/mine-v1")) == 2
    assert "would not list" in refusal(capsys, f"{record}/lab/unversioned", "test")


SALLOC = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "interactive"}


@pytest.mark.parametrize("name", ["interactive", "bash"])
def test_a_task_of_srun_inside_salloc_does_not_train_alone(name):
    variables = SALLOC | {"SLURM_JOB_NAME": name, "SLURM_STEP_ID": "0", "MASTER_PORT": str(free_port())}
    variables |= {"MASTER_ADDR": "127.0.0.1", "SLURM_NODEID": "0"}
    for options, code in (("", 2), ("--trainer.devices 2", 0)):
        ranks = [variables | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), rank) for rank in "01"]
        tasks = [Process(f"fit {SHORT} --run_dir run {options}", own) for own in ranks]
        results = [task.result() for task in tasks]
        assert [own for own, _ in results] == [code, code], results
    assert [row["env_steps"] for row in rows("run")] == [64]


def test_a_command_in_sallocs_own_shell_trains_alone():
    os.environ.update(SALLOC, SLURM_STEP_ID=str(0xFFFFFFFA))
    fit(f"{SHORT} --run_dir run")
    assert [row["env_steps"] for row in rows("run")] == [32, 64]
