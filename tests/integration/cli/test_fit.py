from pathlib import Path

import pytest
import yaml

from lit_ppo.cli import main
from tests.helpers import TINY, assert_same_run, fit, rows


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


def test_help_comes_from_the_docstrings(capsys):
    with pytest.raises(SystemExit):
        fit("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--data.gamma GAMMA The discount." in text and "--model.network.shared" in text and "--wandb.mode" in text


def test_a_misspelt_command_gets_a_suggestion(capsys):
    assert main(["fti"]) == 2 and "Did you mean fit?" in capsys.readouterr().err
