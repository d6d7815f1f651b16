import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY, fit, rows, run


@pytest.mark.parametrize("overlay", ["", *(f"--config overlays/{name}" for name in ("gru", "lstm", "attention"))])
@pytest.mark.parametrize("preset", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml")))
def test_every_preset_runs_with_each_memory_and_fills_its_folder(preset, overlay):
    short = "--trainer.max_epochs 3 --evaluation.every_steps 1 --evaluation.episodes 1 --evaluation.max_steps 20"
    small = "--data.num_envs 2 --data.rollout_steps 16 --data.num_minibatches 2 --data.passes 1"
    fit(f"--config {ROOT}/configs/{preset}.yaml {overlay} {short} {small} --model.compile false")
    (folder,) = Path("runs", preset).iterdir()
    for name in ("config.yaml", "checkpoints/last.ckpt", "checkpoints/best.ckpt", "wandb"):
        assert (folder / name).exists()
    _, _, row = rows(folder, timing=True)
    promised = "env_steps eval/return loss/policy loss/value loss/entropy ppo/approx_kl ppo/clip_fraction time/seconds"
    assert row.keys() >= {*promised.split(), "ppo/explained_variance", "time/steps_per_second"}


def test_the_cartpole_preset_solves_cartpole():
    fit("--config cartpole --run_dir run --evaluation.every_steps 1e6 --wandb.mode disabled --trainer.accelerator cpu")
    assert rows("run")[-1]["eval/return"] >= 475 and rows("run")[-1]["env_steps"] <= 100_000


@pytest.mark.parametrize(
    "option",
    [
        "fast_dev_run true",
        "max_time 00:00:00:00",
        "enable_checkpointing false",
        "limit_train_batches 1",
        "logger false",
    ],
)
def test_other_trainer_options(option):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1 --trainer.enable_progress_bar false --trainer.{option}")
    assert Path("run/checkpoints").exists() == option.startswith(("limit", "logger"))


@pytest.mark.parametrize("command", ["", "doctor", "sweep", "tune", "test", "report", "export"])
def test_help_that_needs_no_model_imports_nothing_slow(command):
    output = run([sys.executable, "-X", "importtime", "-m", "lit_ppo", *command.split(), "--help"])
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert f"usage: python -m lit_ppo {command}" in output and "lit_ppo.cli" in imported
    assert not imported & {"torch", "numpy", "gymnasium", "matplotlib"}
