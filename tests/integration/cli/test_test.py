import re
import shutil
from contextlib import chdir

import pytest

from lit_ppo import PPO
from tests import toy_envs
from tests.helpers import TINY, cli, fit, refusal, train

LAST = "--ckpt_path run/checkpoints/last.ckpt"


def trained(options):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1 --evaluation.episodes 0 {options}")


@pytest.fixture(scope="module")
def counter_run(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("counter")):
        trained("--data.env tests.toy_envs.Counter")
    return folder / "run"


def scores(capsys, options=""):
    """Each line's numbers: the mean, its interval, the least and the most."""
    capsys.readouterr()
    cli(f"test {options if 'ckpt' in options else f'{LAST} {options}'}")
    lines = re.findall(r"^  (\S+) +mean (.*)", capsys.readouterr().out, re.M)
    return {name: list(map(float, re.findall(r"-?[\d.]+\b(?!%)", numbers))) for name, numbers in lines}


def test_the_mean_has_an_interval_and_short_episodes_are_not_favoured(capsys):
    trained("--data.env tests.toy_envs.LengthBySeed")
    margin = 1.96 * 49.5 / 100**0.5
    assert scores(capsys)["return"] == pytest.approx([50.5, 50.5 - margin, 50.5 + margin, 1, 100], abs=0.5)
    assert scores(capsys, "--episodes 1e1 --max_steps 9")["length"][0] == 5


def test_the_episodes_repeat_and_follow_the_seed_and_the_way_of_acting(capsys):
    trained("--data.env tests.toy_envs.Offers")
    first = scores(capsys)
    assert first == scores(capsys, "--data.num_envs 7") != scores(capsys, "--seed 1")
    assert scores(capsys, "--deterministic false")["cost"][0] == pytest.approx(4, abs=0.5)
    assert scores(capsys, "--data.env_kwargs.length 3")["length"] == [3] * 5


def test_a_plain_trainers_checkpoint_may_need_its_env_named(capsys):
    train(PPO(), env=lambda: toy_envs.Counter(), rollout_steps=4, total_steps=1).save_checkpoint("a.ckpt")
    assert "Name it with --data.env" in refusal(capsys, "--ckpt_path a.ckpt", "test")
    assert scores(capsys, "--ckpt_path a.ckpt --data.env tests.toy_envs.Counter")["return"] == [6] * 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: --ckpt_path"),
        ("--ckpt_path run", "It is a folder"),
        (f"{LAST} --episodes 0", "--episodes must be a whole number from 1"),
        (f"{LAST} --episode 5", "Did you mean --episodes?"),
        (f"{LAST} --deterministic maybe", "--deterministic must be true or false"),
        (f"{LAST} --video run/checkpoints/last.ckpt", "ends in .mp4"),
        (f"{LAST} --data.env tests.toy_envs.Aim", "trained on actions Discrete(2), but data.env has Box"),
        (f"{LAST} --data.env tests.toy_teams.Crew", "trained on observations"),
        (f"{LAST} --data.gamma 1", "unknown key data.gamma"),
    ],
)
def test_bad_input(arguments, cause, counter_run, capsys):
    shutil.copytree(counter_run, "run")
    assert cause in refusal(capsys, arguments, "test")
