"""What opening a file may import. Each forbidden name would leave a marker."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.helpers import TINY, cli, fit

MARKS = "import pathlib\npathlib.Path('marker').touch()\ndef make(*args, **kwargs): pass\n"
MINE = """
import functools, gymnasium as gym
from os import mkdir
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TimeLimit
class Env(CartPoleEnv): pass
short = functools.partial(gym.make, "CartPole-v1", max_episode_steps=5)
gym.register("Mine-v0", Env)
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    fit(f"{TINY} --data.total_steps 32 --run_dir {root}/run")
    cli(f"export --ckpt_path {root}/run/checkpoints/last.ckpt --format hub --episodes 1 --output {root}/hub")
    return root


@pytest.fixture(autouse=True)
def downloaded(exported, monkeypatch):
    shutil.copytree(exported, ".", dirs_exist_ok=True)
    Path("mine.py").write_text(MINE)
    for folder in ("hub", "run", ".venv/lib/site-packages", "../elsewhere"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    for file in ("hub/evil.py", "run/evil.py", ".venv/lib/site-packages/installed.py", "../elsewhere/outside.py"):
        Path(file).write_text(MARKS)
    sys.path += [os.path.abspath(folder) for folder in (".venv/lib/site-packages", "../elsewhere")]  # noqa: PTH100
    yield
    for name in ("hub", "hub.evil", "run", "run.evil", "installed", "outside"):
        sys.modules.pop(name, None)


def rename(network=None, **data):
    config = json.loads(Path("hub/config.json").read_text())
    config["checkpoint"]["datamodule_hyper_parameters"] |= data
    config["checkpoint"]["policy"]["network"] |= network or {}
    Path("hub/config.json").write_text(json.dumps(config))


def untrusting(arguments, code=0):
    cli(arguments, code, trusts_the_tests=False)


def assert_refused(capsys, arguments, name):
    capsys.readouterr()
    untrusting(arguments, code=2)
    message = capsys.readouterr().err
    assert name in message and "--trust" in message and not Path("marker").exists()


@pytest.mark.parametrize(
    "env",
    [
        "os.mkdir",
        "mine.mkdir",
        "mine.gym",
        "hub.evil.make",
        "hub.evil:CartPole-v1",
        "installed.make",
        "outside.make",
        "outside:CartPole-v1",
        "vmas:hub/evil.py",
        "gymnasium.make",
        "gymnasium.envs.registration.load_env_creator",
        "lit_ppo.runs.storage.files.write_atomically",
    ],
)
def test_an_env(env, capsys):
    rename(env=env, env_kwargs={"path": "marker"})
    assert_refused(capsys, "test --ckpt_path hub", env)


@pytest.mark.parametrize("name", ["hub.evil.make", "outside:make", "outside", "builtins.print"])
@pytest.mark.parametrize(
    "place",
    [
        lambda name: {"wrappers": [name]},
        lambda name: {"wrappers": [{"class_path": name, "init_args": {}}]},
        lambda name: {"wrappers": f"[{{class_path: '{name}'}}]"},
        lambda name: {"network": {"encoder": name}},
        lambda name: {"network": {"critic": {"memory": {"class_path": name}}}},
    ],
)
def test_a_wrapper_or_a_part_of_the_network(place, name, capsys):
    rename(**place(name))
    assert_refused(capsys, "test --ckpt_path hub", name)


def test_export_an_opponent_and_a_run_folder(capsys):
    rename(network={"head": "hub.evil.make"})
    assert_refused(capsys, "export --ckpt_path hub", "hub.evil.make")
    fit(f"{TINY} --data.total_steps 32 --data.env openspiel:kuhn_poker --run_dir game")
    assert_refused(capsys, "test --ckpt_path game/checkpoints/last.ckpt --opponent hub", "hub.evil.make")
    saved = torch.load("run/checkpoints/last.ckpt")
    saved["datamodule_hyper_parameters"]["env"] = "run.evil.make"
    torch.save(saved, "run/checkpoints/last.ckpt")
    Path("run/run.json").unlink()
    assert_refused(capsys, "test --ckpt_path run/checkpoints/last.ckpt", "run.evil.make")


def test_inside_the_folder_its_files_are_not_ones_own(capsys, monkeypatch):
    rename(env="evil.make")
    monkeypatch.chdir("hub")
    assert_refused(capsys, "test --ckpt_path .", "evil.make")


@pytest.mark.parametrize(
    ("section", "settings"),
    [
        ("data", {"env": "hub.evil.make"}),
        ("model", {"optimizer": "hub.evil.make"}),
        ("model", {"extra_losses": {"mine": "hub.evil.make"}}),
        ("model", {"schedules": {"sil": {"coef": "hub.evil.make"}}}),
        ("model", {"extra_losses": {"symmetry": {"observation": "hub.evil.make"}}}),
        ("model", {"extra_losses": {"mine": {"class_path": "symmetry", "init_args": {"action": "hub.evil.make"}}}}),
        ("trainer", {"callbacks": [{"class_path": "hub.evil.make"}]}),
    ],
)
def test_the_config_that_the_card_says_to_train(section, settings, capsys):
    config = yaml.safe_load(Path("hub/config.yaml").read_text())
    config[section] |= settings
    Path("hub/config.yaml").write_text(yaml.safe_dump(config))
    assert_refused(capsys, "fit --config hub/config.yaml", "hub.evil.make")
    assert_refused(capsys, "sweep --config hub/config.yaml --output out --slurm job.sh", "hub.evil.make")


@pytest.mark.parametrize(
    "data",
    [
        {"env": "mine.Env", "wrappers": [{"class_path": "mine.TimeLimit", "init_args": {"max_episode_steps": 5}}]},
        {"env": "mine.short", "wrappers": ["gymnasium.wrappers.FlattenObservation"]},
        {"env": "mine:Mine-v0", "wrappers": ["lit_ppo.envs.wrappers.PayForPosition"]},
    ],
)
def test_ones_own_files_and_known_wrappers_need_no_trust(data):
    rename(**data)
    untrusting("test --ckpt_path hub --episodes 1")


def test_trust_and_ones_own_options_open_it():
    rename(env="outside.make")
    untrusting("test --ckpt_path hub --episodes 1 --data.env tests.toy_envs.Counter --data.env CartPole-v1")
    untrusting(f"fit {TINY} --data.total_steps 32 --init_from hub")
    assert not Path("marker").exists()
    untrusting("test --ckpt_path hub --trust", code=2)  # it runs, and makes no env
    assert Path("marker").exists()
