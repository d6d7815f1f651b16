import shlex
from pathlib import Path

import pytest
import yaml

from lit_ppo import RolloutDataModule
from lit_ppo.cli import main
from tests import toy_envs
from tests.helpers import TINY, assert_same_run, cli, refusal, rows

SHORT = f"{TINY} --data.total_steps 96 --evaluation.every_steps 1000"
LAST = "--ckpt_path run/checkpoints/last.ckpt"


class Counting(RolloutDataModule):
    """Has a key of its own, and an env that no config can name.

    Args:
        length: The steps in an episode.
    """

    def __init__(self, length: int = 3, **kwargs):
        super().__init__(env=lambda length: toy_envs.Counter(length), env_kwargs={"length": length}, **kwargs)


class Plain(RolloutDataModule):
    """Has no key of its own, so only its name tells its runs from others."""


def script(arguments, cls=Counting, code=0):
    assert main(shlex.split(arguments), datamodule_class=cls) == code


def test_its_keys_are_options_and_it_resumes_tests_and_reports(capsys):
    script(f"fit {SHORT} --data.length 5 --run_dir whole")
    script(f"fit {SHORT} --data.length 5 --run_dir run --trainer.max_epochs 2")
    script(f"fit {LAST} --trainer.max_epochs -1")
    assert_same_run("whole", "run")
    assert rows("run")[-1]["episode/length"] == 5
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["length"] == 5

    script(f"test {LAST} --episodes 2")
    assert "return  mean 15 " in capsys.readouterr().out
    script(f"test {LAST} --episodes 2 --data.env_kwargs.length 4")
    assert "return  mean 10 " in capsys.readouterr().out
    assert "Name it with --data.env" in refusal(capsys, LAST, "test")

    cli("report whole run")
    assert "| Counting | 2 | 96 | 15 [15, 15] |" in capsys.readouterr().out
    script(f"fit {SHORT} --init_from run/checkpoints/last.ckpt --run_dir new --trainer.max_epochs 1")
    assert rows("new")[0]["episode/length"] == 3


def test_its_run_cannot_go_on_under_another_class_and_is_reported_apart(capsys):
    options = f"{SHORT} --data.env tests.toy_envs.Counter --trainer.max_epochs 1"
    script(f"fit {options} --run_dir run", Plain)
    for arguments in (LAST, f"{options} --run_dir run", "--config run/config.yaml --run_dir new"):
        assert "trained by the class Plain, not RolloutDataModule" in refusal(capsys, arguments)
    cli(f"test {LAST} --episodes 2")  # its env has a name, so the class is not needed
    assert "return  mean 6 " in capsys.readouterr().out

    cli(f"fit {options} --run_dir base")
    script("fit --config base/config.yaml --run_dir second --seed_everything 1", Plain)
    cli("report run base second")
    table = capsys.readouterr().out
    assert "| datamodule_class=Plain | 2 |" in table and "| datamodule_class=RolloutDataModule | 1 |" in table


def test_help_doctor_and_refusals_know_its_keys(capsys):
    with pytest.raises(SystemExit):
        script("fit --help")
    assert "--data.length LENGTH The steps in an episode." in " ".join(capsys.readouterr().out.split())
    script("doctor --data.length 4 --data.num_envs 2 --data.rollout_steps 8 --steps 8")
    assert "4 ended, with a length of 4" in capsys.readouterr().out
    for option, cause in {"--data.lenght 4": "Did you mean data.length?", "--data.env CartPole-v1": "env"}.items():
        script(f"fit {option}", code=2)
        message = capsys.readouterr().err
        assert cause in message and len(message.splitlines()) <= 2
