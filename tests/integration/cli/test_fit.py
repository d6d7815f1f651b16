from http import HTTPStatus
from pathlib import Path

import numpy as np
import pytest
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import Timer

from lit_ppo.cli import main
from lit_ppo.runs.storage.yaml_files import read_config
from tests.helpers import TINY, assert_same_run, fit, refusal, rows

ROOT_TWO, UNSAVABLE = np.sqrt(2), [object()]


class HasOddDefaults(Callback):
    def __init__(self, scale: float = ROOT_TWO, status: int = HTTPStatus.OK):
        pass


class OwnTimer(Timer):
    pass


class HasAnObjectAsDefault(Callback):
    def __init__(self, things: list = UNSAVABLE):
        pass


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


def test_defaults_that_are_enums_or_numpy_numbers_are_saved_as_plain_values(config_of):
    options = f"{TINY} --run_dir run --trainer.callbacks [Timer,{__name__}.HasOddDefaults] --trainer.max_epochs 1"
    printed = config_of(options)
    fit(options)
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 2")
    for config in (printed, yaml.safe_load(Path("run/config.yaml").read_text())):
        timer, odd = (callback["init_args"] for callback in config["trainer"]["callbacks"])
        assert timer["interval"] == "step" and odd == {"scale": 2**0.5, "status": 200}
    assert len(rows("run")) == 2


def test_a_printed_config_keeps_text_that_looks_like_a_number(capsys):
    with pytest.raises(SystemExit):
        fit("""--data.env_kwargs '{level: "1e3"}' --print_config""")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert read_config(Path("printed.yaml"))["data"]["env_kwargs"] == {"level": "1e3"}


def test_a_timer_may_pause_the_run_at_the_end_of_an_epoch():
    timer = "{class_path: Timer, init_args: {duration: {microseconds: 1}, interval: epoch}}"
    fit(f"{TINY} --run_dir run --trainer.callbacks+ '{timer}'")
    assert len(rows("run")) == 1


@pytest.mark.parametrize(
    ("callback", "words"),
    [
        ("'{class_path: Timer, init_args: {duration: {hours: 1}}}'", ["Timer would stop", "trainer.max_time"]),
        (f"{__name__}.OwnTimer --trainer.callbacks.duration 00:01:00:00", ["Timer would stop"]),
        ("'{class_path: Timer, init_args: {duration: soon}}'", ["Timer cannot be made", "DD:HH:MM:SS"]),
        ("'{class_path: EarlyStopping, init_args: {monitor: a, mode: up}}'", ["EarlyStopping cannot be made", "up"]),
        (f"{__name__}.HasAnObjectAsDefault", ["HasAnObjectAsDefault has a default argument"]),
        (f"{__name__}.HasAnObjectAsDefault --print_config", ["HasAnObjectAsDefault has a default argument"]),
    ],
)
def test_a_callback_that_cannot_be_used_is_refused_with_the_cause(capsys, callback, words):
    message = refusal(capsys, f"{TINY} --trainer.callbacks+ {callback}")
    assert all(own in message for own in words) and "subclass" not in message.lower()


def test_help_comes_from_the_docstrings(capsys):
    with pytest.raises(SystemExit):
        fit("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--data.gamma GAMMA The discount." in text and "--model.network.shared" in text and "--wandb.mode" in text


def test_a_misspelt_command_gets_a_suggestion(capsys):
    assert main(["fti"]) == 2 and "Did you mean fit?" in capsys.readouterr().err


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_a_profilers_report_is_printed(profiler, capsys):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 2 --evaluation.episodes 0 --trainer.profiler {profiler}")
    assert capsys.readouterr().out.count("Profiler Report") == 1
    assert [path.name for path in Path().iterdir()] == ["run"]
    assert any(Path("run").glob("*.pt.trace.json")) == (profiler == "pytorch")
