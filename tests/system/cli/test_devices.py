import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.forks import free_port, on_ranks
from tests.helpers import TINY, assert_same_run, checkpoint, command, fit, refusal, rows, run

TWO = f"{TINY} --config overlays/ddp"
MOMENTS = "policy.inputs.parts.0.normalizer._extra_state"


def run_all(*commands):
    """Each is (words, variables). They run at the same time, and must all succeed."""
    processes = [subprocess.Popen(words, env=os.environ | variables) for words, variables in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()


def test_one_machine_two_torchrun_nodes_and_two_slurm_tasks_give_the_same_single_run():
    options = f"{TINY} --wandb.mode offline"
    output = run(f"{options} --config overlays/ddp --run_dir local")
    assert all(
        line.startswith(("Training", "Network", "Finished")) or line.endswith("left") for line in output.splitlines()
    )
    assert output.count("Finished") == 1 and [row["env_steps"] for row in rows("local")] == [64, 128, 192, 256, 320]

    torchrun = (
        f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    arguments = f"-m lit_ppo fit {options} --trainer.num_nodes 2"
    run_all(*((shlex.split(f"{torchrun} --node-rank {node} {arguments}"), {}) for node in (0, 1)))
    (folder,) = Path("runs/CartPole-v1").iterdir()
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1
    assert_same_run("local", folder)

    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
    job |= {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "job"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = command(f"{options} --trainer.num_nodes 2 --run_dir slurm")
    run_all(*((words, job | {"SLURM_PROCID": task, "SLURM_NODEID": task}) for task in "01"))
    assert_same_run("local", "slurm")


def test_statistics_and_episodes_are_pooled_and_history_counts_once_after_a_resume():
    def moments():
        return [torch.load(f"state-{rank}.pt")[MOMENTS][:3].flatten().tolist() for rank in (0, 1)]

    options = "--data.env tests.toy_envs.ByRank --evaluation.episodes 0 --trainer.callbacks+ tests.ranks.KeepState"
    on_ranks(2, fit, f"{TWO} {options} --run_dir run --trainer.max_epochs 2")
    assert moments() == [pytest.approx([128, 5, 5])] * 2  # the count, the mean and the deviation
    on_ranks(2, fit, "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert moments() == [pytest.approx([320, 5, 5])] * 2
    assert [row["episode/return"] for row in rows("run")] == [30] * 5  # all from rank 1


def test_saved_with_8_envs_on_two_ranks_and_resumed_with_4_on_one(capsys):
    data = "--data.env tests.toy_envs.Witness --data.num_envs 8 --data.total_steps 1024"
    on_ranks(
        2, fit, f"{TWO} {data} --run_dir run --trainer.max_epochs 2 --evaluation.episodes 0 --data.replay.updates 0"
    )
    fit(f"{TINY} {data} --run_dir other --seed_everything 1 --trainer.max_epochs 1 --evaluation.episodes 0")
    draws = Path("draws").read_text().split()
    assert len(set(draws)) == len(draws) == 3 * 2 * 8  # no two envs share a stream, over ranks or over seeds
    before = checkpoint("run")

    one = "--trainer.devices 1 --trainer.strategy auto --data.num_envs 4"
    fit(f"--ckpt_path run/checkpoints/last.ckpt {one} --trainer.max_epochs 3 --model.learning_rate 1e-9")
    output = capsys.readouterr().out
    assert output.count("new episodes start: the checkpoint has 2 ranks and this run has 1") == 1
    assert "replay, so those from rank 1 on are dropped" in output
    after, weight = checkpoint("run"), "policy.actor.layers.0.weight"
    torch.testing.assert_close(after["state_dict"][weight], before["state_dict"][weight])
    assert after["optimizer_states"][0]["state"][0]["step"] == 3 * 4
    assert after["state_dict"][MOMENTS][0] == rows("run")[-1]["env_steps"] == 512 + 64
    assert rows("run")[-1]["ppo/learning_rate"] == pytest.approx(0.5e-9)


def test_a_nan_from_one_ranks_env_stops_both_with_one_message():
    env = "--data.env tests.toy_envs.Faulty --data.env_kwargs '{field: observation, at: 22, on_rank: 1}'"
    output = run(f"{TWO} --run_dir run {env} --checkpoint.every_seconds 0", 1)
    assert output.count("Rank 1: Env 0 returned NaN in its observation at step 22") == 1 and "Traceback" not in output
    assert checkpoint("run")["data"]["history"]["env_steps"] == 64


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_resume_exactly():
    options = f"{TWO} --trainer.accelerator gpu --trainer.deterministic true"
    run(f"{options} --run_dir whole")
    run(f"{options} --run_dir run --trainer.max_epochs 2")
    run(f"{options} --run_dir run")
    assert_same_run("whole", "run")


@pytest.mark.parametrize(
    ("options", "stays_on_cpu"),
    [
        ("", True),
        ("--trainer.devices [0]", False),
        ("--trainer.devices 4", False),
        ("--trainer.num_nodes 2", False),
        ("--model.network.hidden_sizes [1000,1000]", False),
        ("--model.network.hidden_sizes [256,256] --data.rollout_steps 2000", False),
        ("--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [40,40,3]", False),
    ],
)
def test_auto_leaves_a_small_network_on_the_cpu(options, stays_on_cpu, monkeypatch, capsys):
    """Lightning is told that there is a GPU, and is stopped once it has been asked for an accelerator."""

    def stop(**trainer):
        raise ValueError(f"asked for {trainer['accelerator']}")

    monkeypatch.setattr("lit_ppo.cli.trainer.CUDAAccelerator.is_available", lambda: True)
    monkeypatch.setattr("lit_ppo.cli.trainer.CUDAAccelerator.auto_device_count", lambda: 4)
    monkeypatch.setattr("lit_ppo.cli.trainer.Trainer", stop)
    message = refusal(capsys, f"{TINY} --trainer.accelerator auto {options}")
    assert f"asked for {'cpu' if stays_on_cpu else 'auto'}" in message
