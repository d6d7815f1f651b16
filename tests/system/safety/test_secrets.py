"""Nothing that is made to be shared holds a secret or the user's paths."""

import shlex
import sys
from pathlib import Path

import pytest
import wandb
from pytorch_lightning.loggers import CSVLogger

from tests.helpers import TINY, cli, fit, refusal, run, train

KEY, LOGIN, HOME = "sk-live-1234", "ann:hunter22", "/home/ann-private"
KWARGS = f"{{api_key: {KEY}, server: 'tcp://{LOGIN}@sim', level: {HOME}/easy.txt}}"
SECRETIVE = f'{TINY} --data.total_steps 32 --data.env mine.make --data.env_kwargs "{KWARGS}"'
MINE = """
import gymnasium as gym
def make(api_key=None, server=None, level=None, fails=False):
    if fails:
        raise ValueError(f"{server} does not know {api_key}")
    return gym.make("CartPole-v1")
class Remembers(gym.Wrapper):
    def state_dict(self): return {"token": "sk-live-" + "1234", "cache": "/home/ann-private/cache"}
    def load_state_dict(self, state): pass
"""


@pytest.fixture(autouse=True)
def mine():
    Path("mine.py").write_text(MINE)


def leaks(*files):
    assert files
    secrets = (KEY, "hunter22", "ann-private", str(Path.cwd()))
    return [(str(file), own) for file in files for own in secrets if own.encode() in Path(file).read_bytes()]


def test_a_hub_folder_is_clean_and_asks_for_what_it_lacks(capsys):
    fit(f"{SECRETIVE} --run_dir {Path.cwd()}/run")
    export = "export --ckpt_path run/checkpoints/last.ckpt --format hub --episodes 1 --output hub"
    cli(f"{export} --data.env_kwargs.api_key {KEY}")
    assert leaks(*Path("hub").iterdir()) == []
    assert "data.env_kwargs.server was blanked" in refusal(capsys, "--ckpt_path hub", "test")
    assert "data.env_kwargs.server was blanked" in refusal(capsys, "--config hub/config.yaml")
    cli("test --ckpt_path hub --episodes 1 --data.env_kwargs '{server: a, level: b}'")


def test_wandb_gets_neither_from_the_config_nor_from_the_command_line_nor_from_git():
    run(["git", "init", "--quiet"])
    run(["git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-m", "a"])
    run(["git", "remote", "add", "origin", f"https://{KEY}@example.org/repo"])
    run(f"{SECRETIVE} --wandb.mode offline --wandb.name api_key={KEY} --run_dir {Path.cwd()}/run")
    (record,) = Path("run/wandb").glob("offline-*/*.wandb")
    assert leaks(record, *record.parent.glob("files/*.json"), *record.parent.glob("files/*.yaml")) == []
    assert b"-m lit_ppo fit --data.num_envs 2" in record.read_bytes()


def test_a_checkpoint_that_is_an_artifact_is_clean_and_resumes(monkeypatch):
    added, add_file = [], wandb.Artifact.add_file

    def spy(artifact, path):
        added.append(Path(Path(path).name))
        added[-1].write_bytes(Path(path).read_bytes())
        return add_file(artifact, path)

    monkeypatch.setattr(wandb.Artifact, "add_file", spy)
    monkeypatch.setenv("WANDB_DATA_DIR", "data")
    fit(f"{SECRETIVE} --data.replay {{}} --wandb.mode offline --wandb.log_checkpoints true --run_dir {Path.cwd()}/run")
    assert leaks(*added) == []
    fit(f'--ckpt_path last.ckpt --data.total_steps 64 --wandb.mode disabled --data.env_kwargs "{KWARGS}"')


def test_wandb_gets_none_from_the_names_of_a_sweeps_folders():
    grid = f"data.env_kwargs.level={HOME}/a.txt data.env_kwargs.server=tcp://{LOGIN}@a"
    run(
        [
            sys.executable,
            "-m",
            "lit_ppo",
            "sweep",
            *shlex.split(f"{SECRETIVE} --grid {grid} --seeds 1 --output out --wandb.mode offline"),
        ]
    )
    assert leaks(*Path("out").rglob("*.wandb")) == []


def test_a_wrappers_state_in_a_hub_folder():
    fit(f"{TINY} --data.total_steps 32 --data.wrappers [mine.Remembers] --run_dir run")
    cli("export --ckpt_path run/checkpoints/last.ckpt --format hub --episodes 1 --output hub")
    assert leaks(*Path("hub").iterdir()) == []
    cli("test --ckpt_path hub --episodes 1")


def test_a_plain_trainers_logger():
    kwargs = {"api_key": KEY, "level": f"{HOME}/easy.txt"}
    train(trainer={"logger": CSVLogger("logs")}, env="mine.make", env_kwargs=kwargs, rollout_steps=4, total_steps=1)
    (logged,) = Path("logs").rglob("hparams.yaml")
    assert leaks(logged) == [] and "learning_rate" in logged.read_text() and "mine.make" in logged.read_text()


def test_a_report_keeps_groups_apart_whose_names_are_blanked():
    grid = f"data.env_kwargs.level={HOME}/a,{HOME}/b data.env_kwargs.server=tcp://{LOGIN}@a,tcp://{LOGIN}@b"
    cli(f"sweep {SECRETIVE} --grid {grid} --seeds 1 --output {Path.cwd()}/out")
    cli(f"report {Path.cwd()}/out --format svg")
    assert leaks(*Path("report").iterdir(), *Path("out").glob("report.*")) == []
    assert (
        len(
            {
                line.split(",rollout/return")[0]
                for line in Path("report/curves.csv").read_text().splitlines()
                if ",rollout/" in line
            }
        )
        == 4
    )


def test_a_study_goes_on_with_a_renewed_key_but_not_with_another_path(capsys):
    Path("space.yaml").write_text(f"data.env_kwargs.level: [{HOME}/a, {HOME}/b]")
    tune = f"tune {SECRETIVE} --space space.yaml --finalists 1 --fresh_seeds 1 --output out"
    cli(f"{tune} --trials 1")
    cli(f"{tune} --trials 2 --data.env_kwargs.api_key renewed-key")
    assert leaks("out/study.log", "out/trials.csv") == [] and HOME in Path("out/best.yaml").read_text()
    cli(f"{tune} --trials 3 --data.env_kwargs.level {HOME}/other/easy.txt", code=2)
    assert "other settings" in capsys.readouterr().err


def test_an_error_that_quotes_them(capsys):
    Path("said").write_text(refusal(capsys, f"{SECRETIVE} --data.env_kwargs.fails true"))
    assert leaks("said") == []
    fit(f"{SECRETIVE} --run_dir run")
    Path("said").write_text(refusal(capsys, f"{SECRETIVE} --run_dir run --data.env_kwargs.server other"))
    assert [own for _, own in leaks("said")] in ([], ["ann-private"])  # a message may name a file
