import sys
from pathlib import Path

import pytest
import yaml

from lit_ppo.cli import main
from tests.helpers import ROOT, TINY, assert_same_run, fit, rows, run


@pytest.mark.parametrize("overlay", ["", "--config overlays/gru", "--config overlays/lstm"])
@pytest.mark.parametrize("preset", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml")))
def test_every_preset_runs_with_each_memory_and_fills_its_folder(preset, overlay):
    short = "--trainer.max_epochs 3 --evaluation.every_steps 1 --evaluation.episodes 1 --evaluation.max_steps 20"
    small = "--data.num_envs 2 --data.rollout_steps 16 --data.num_minibatches 2 --data.passes 1"
    fit(f"--config {ROOT}/configs/{preset}.yaml {overlay} {short} {small}")
    (folder,) = Path("runs", preset).iterdir()
    for name in ("config.yaml", "checkpoints/last.ckpt", "checkpoints/best.ckpt", "wandb"):
        assert (folder / name).exists()
    _, _, row = rows(folder, timing=True)
    promised = "env_steps eval/return loss/policy loss/value loss/entropy ppo/approx_kl ppo/clip_fraction time/seconds"
    assert row.keys() >= {*promised.split(), "ppo/explained_variance", "time/steps_per_second"}


def test_the_cartpole_preset_solves_cartpole():
    fit("--config cartpole --run_dir run --evaluation.every_steps 1e6 --wandb.mode disabled --trainer.accelerator cpu")
    assert rows("run")[-1]["eval/return"] >= 475 and rows("run")[-1]["env_steps"] <= 100_000


def test_runs_without_a_preset_get_their_own_folders_under_the_envs_name():
    for _ in range(2):
        fit(f"{TINY} --data.env FrozenLake-v1 --trainer.max_epochs 1")
    assert len(list(Path("runs/FrozenLake-v1").iterdir())) == 2


def test_a_runs_config_repeats_it():
    fit(f"{TINY} --run_dir a --seed_everything 3 --model.optimizer RMSprop --model.optimizer.init_args.alpha 0.9")
    fit("--config a/config.yaml --run_dir b")
    assert_same_run("a", "b")
    assert yaml.safe_load(Path("b/config.yaml").read_text())["seed_everything"] == 3


def test_lightnings_own_callbacks_and_loggers_work_and_survive_a_resume():
    stop = "{class_path: EarlyStopping, init_args: {monitor: env_steps, mode: max, stopping_threshold: 100}}"
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir logs"
    fit(f"{TINY} --run_dir run --trainer.callbacks+ '{stop}' {logger} --trainer.max_epochs 2")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert len(rows("run")) == 4 and len(rows("logs/lightning_logs/version_1")) == 2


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


def test_help_comes_from_the_docstrings(capsys):
    with pytest.raises(SystemExit):
        fit("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--data.gamma GAMMA The discount." in text and "--model.network.shared" in text and "--wandb.mode" in text


@pytest.mark.parametrize("command", ["", "doctor", "test", "report", "export"])
def test_help_that_needs_no_model_imports_nothing_slow(command):
    output = run([sys.executable, "-X", "importtime", "-m", "lit_ppo", *command.split(), "--help"])
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert f"usage: python -m lit_ppo {command}" in output and "lit_ppo.cli" in imported
    assert not imported & {"torch", "numpy", "gymnasium", "matplotlib"}


def test_a_misspelt_command_gets_a_suggestion(capsys):
    assert main(["fti"]) == 2 and "Did you mean fit?" in capsys.readouterr().err
