import os

import pytest

from tests.helpers import TINY, fit, refusal, rows


def test_a_launcher_that_disagrees_with_the_config_is_refused(capsys):
    os.environ.update(TORCHELASTIC_RUN_ID="1", WORLD_SIZE="2", RANK="0", LOCAL_RANK="0")
    assert "torchrun has 2 process(es)" in refusal(capsys, TINY)


def test_one_process_in_a_batch_script_with_several_tasks_trains():
    os.environ.update(SLURM_NTASKS="4", SLURM_NTASKS_PER_NODE="4", SLURM_PROCID="0", SLURM_LOCALID="0")
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1")
    assert len(rows("run")) == 1


@pytest.mark.parametrize(
    ("options", "stays_on_cpu"),
    [
        ("", True),
        ("--trainer.devices [0]", False),
        ("--model.network.hidden_sizes [1000,1000]", False),
        ("--model.network.hidden_sizes [256,256] --data.rollout_steps 2000", False),
        ("--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [40,40,3]", False),
    ],
)
def test_auto_leaves_a_small_network_on_the_cpu(options, stays_on_cpu, monkeypatch, capsys):
    """Lightning is told that there is a GPU, and is stopped once it has been asked for an accelerator."""

    def stop(**trainer):
        raise ValueError(f"asked for {trainer['accelerator']}")

    monkeypatch.setattr("lit_ppo.cli.devices.CUDAAccelerator.is_available", lambda: True)
    monkeypatch.setattr("lit_ppo.cli.fit.Trainer", stop)
    message = refusal(capsys, f"{TINY} --trainer.accelerator auto {options}")
    assert f"asked for {'cpu' if stays_on_cpu else 'auto'}" in message
