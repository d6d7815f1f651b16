import os

import gymnasium as gym
import pytest
from pytorch_lightning.accelerators import CPUAccelerator

from tests.helpers import TINY, fit, refusal, rows, train


@pytest.mark.parametrize("devices", [1, 4])
def test_a_launcher_that_disagrees_with_the_config_is_refused(capsys, devices):
    os.environ.update(TORCHELASTIC_RUN_ID="1", WORLD_SIZE="2", RANK="0", LOCAL_RANK="0")
    assert "torchrun has 2 process(es)" in refusal(capsys, f"{TINY} --trainer.devices {devices}")


def test_one_process_in_a_batch_script_with_several_tasks_trains():
    os.environ.update(SLURM_NTASKS="4", SLURM_PROCID="0", SLURM_LOCALID="0")
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1")
    assert len(rows("run")) == 1


def test_two_ranks_with_one_gpu_are_refused_with_the_way_out(capsys, monkeypatch):
    monkeypatch.setattr("lit_ppo.cli.trainer.CUDAAccelerator.auto_device_count", lambda: 1)
    message = refusal(capsys, f"{TINY} --config overlays/ddp --trainer.accelerator auto")
    assert "sees only 1 GPU" in message and "--trainer.accelerator cpu" in message


CALLS = []


def recorded_env():
    CALLS.append("env")
    return gym.make("CartPole-v1")


@pytest.mark.parametrize("is_command", [True, False])
def test_the_device_is_set_before_any_env_is_made(is_command, monkeypatch):
    """On a GPU, `setup_device` is Lightning's call of `torch.cuda.set_device`."""
    CALLS.clear()
    monkeypatch.setattr(CPUAccelerator, "setup_device", lambda self, device: CALLS.append("device"))
    if is_command:
        fit(f"{TINY} --data.env {__name__}.recorded_env --trainer.max_epochs 1 --evaluation.episodes 0")
    else:
        train(env=recorded_env, num_envs=2, rollout_steps=8, total_steps=16, passes=1)
    assert CALLS[0] == "device" and "env" in CALLS
