import os

from tests.helpers import TINY, fit, refusal, rows


def test_a_launcher_that_disagrees_with_the_config_is_refused(capsys):
    os.environ.update(TORCHELASTIC_RUN_ID="1", WORLD_SIZE="2", RANK="0", LOCAL_RANK="0")
    assert "torchrun has 2 process(es)" in refusal(capsys, TINY)


def test_one_process_in_a_batch_script_with_several_tasks_trains():
    os.environ.update(SLURM_NTASKS="4", SLURM_NTASKS_PER_NODE="4", SLURM_PROCID="0", SLURM_LOCALID="0")
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1")
    assert len(rows("run")) == 1
