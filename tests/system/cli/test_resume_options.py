"""Continuing, extending and forking a run, and what becomes of its folder."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lit_ppo.runs.storage.run_folder import RunFolder
from tests.helpers import TINY, assert_same_run, fit, refusal, rows, train

LAST = "--ckpt_path run/checkpoints/last.ckpt"
FINISH = f"{LAST} --trainer.max_epochs -1"


@pytest.fixture(scope="module")
def first_half(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_half")
    with chdir(folder):
        fit(f"{TINY} --run_dir run --trainer.max_epochs 5")
    return folder / "run"


@pytest.fixture
def paused(first_half):
    shutil.copytree(first_half, "run")


def test_a_finished_or_paused_run_says_so_and_is_left_alone(paused, capsys):
    def files():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    for arguments, message in [(LAST, "Add --trainer.max_epochs -1"), (f"{TINY} --run_dir run", "already finished")]:
        before = files()
        fit(arguments)
        assert message in capsys.readouterr().out and files() == before
        fit(FINISH)


def test_a_finished_run_can_be_extended(paused):
    fit(FINISH)
    fit(f"{TINY} --run_dir run --data.total_steps 400")
    assert [row["env_steps"] for row in rows("run")] == list(range(32, 417, 32))


def test_a_different_config_in_the_same_folder_is_refused_naming_the_keys(paused, capsys):
    message = refusal(capsys, f"{TINY} --run_dir run --data.gamma 0.5 --seed_everything 1 --wandb.name free")
    assert "data.gamma: 0.995 -> 0.5" in message and "seed_everything: 0 -> 1" in message and "wandb" not in message


def test_an_option_beside_ckpt_path_is_applied_in_the_optimiser_printed_and_kept(paused, capsys):
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        fit(f"{LAST} --model.learning_rate 1e-5 --trainer.max_epochs 6")
    assert "model.learning_rate: 0.0015 -> 1e-05" in capsys.readouterr().out
    assert rates == pytest.approx([0.5e-5] * 4)
    fit(FINISH)
    assert rows("run")[-1]["ppo/learning_rate"] == pytest.approx(0.1e-5)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--model.network.hidden_sizes 9", "model.network.hidden_sizes: [8] -> [9]"),
        ("--model.optimizer SGD", "model.optimizer"),
        ("--config overlays/ewma", "model.ewma: None -> on"),
        ("--model.lagrangian.cost_limit 1", "model.lagrangian: None -> on"),
        ("--seed_everything 1", "seed_everything"),
        ("--config overlays/gru", "model.network.memory: None -> gru"),
        ("--data.env Acrobot-v1", "The checkpoint was trained on observations"),
    ],
)
def test_an_option_that_cannot_be_applied_is_refused(paused, option, cause, capsys):
    assert cause in refusal(capsys, f"{FINISH} {option}")


def test_a_fork_leaves_its_source_alone_and_the_same_command_continues_it(paused):
    before = Path("run/checkpoints/last.ckpt").read_bytes()
    fit(f"{LAST} --run_dir fork --trainer.max_epochs 7")
    first_part = rows("fork", timing=True)
    fit(f"{FINISH} --run_dir fork")
    assert rows("fork", timing=True)[:7] == first_part  # not trained again
    assert Path("run/checkpoints/last.ckpt").read_bytes() == before and len(rows("run")) == 5
    fit(FINISH)
    assert_same_run("run", "fork")


def test_a_fork_into_another_runs_folder_is_refused(paused, capsys):
    fit(f"{TINY} --run_dir other --trainer.max_epochs 1")
    assert "did not start from" in refusal(capsys, f"{FINISH} --run_dir other")
    fit(f"{LAST} --run_dir fork --trainer.max_epochs 6")
    fit(f"{LAST} --trainer.max_epochs 7")
    assert "did not start from" in refusal(capsys, f"{FINISH} --run_dir fork")


def test_a_run_that_moved_on_while_this_one_was_starting_is_left_alone(paused, monkeypatch, capsys):
    def meanwhile(self):
        monkeypatch.setattr(RunFolder, "locked", locked)
        fit(FINISH)
        return locked(self)

    locked = RunFolder.locked
    monkeypatch.setattr(RunFolder, "locked", meanwhile)
    fit(f"{TINY} --run_dir run", 2)
    assert "Another process changed" in capsys.readouterr().err and len(rows("run")) == 10


def test_a_saved_config_beside_ckpt_path_does_not_undo_it(paused, capsys):
    Path("printed.yaml").write_text("ckpt_path: null")
    fit(f"{LAST} --config run/config.yaml --config printed.yaml --run_dir fork --trainer.max_epochs 6")
    assert "Forking from" in capsys.readouterr().out


def test_a_time_limit_counts_from_each_start():
    options = "--trainer.max_time '{milliseconds: 1}' --data.rollout_steps 200 --data.total_steps 1e4"
    for epochs in (1, 2):
        fit(f"{TINY} --run_dir run {options}")
        assert len(rows("run")) == epochs


def test_a_moved_folder_continues_where_it_is_now(paused, monkeypatch):
    Path("run").rename("moved")
    monkeypatch.chdir("moved/checkpoints")
    fit("--ckpt_path last.ckpt --trainer.max_epochs -1")
    assert len(rows("..")) == 10 and not list(Path("../..").rglob("run"))


def test_going_back_to_an_older_checkpoint_keeps_what_it_replaces(paused):
    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/five.ckpt")
    fit(FINISH)
    newest = Path("run/checkpoints/last.ckpt").read_bytes()
    fit("--ckpt_path run/checkpoints/five.ckpt --trainer.max_epochs 6")
    (kept,) = Path("run/superseded").iterdir()
    assert (len(rows("run")), len(rows(kept))) == (6, 10) and (kept / "last.ckpt").read_bytes() == newest


def test_a_run_that_died_before_its_first_checkpoint_starts_again(paused):
    shutil.rmtree("run/checkpoints")
    fit(f"{TINY} --run_dir run --trainer.max_epochs 2")
    fit(f"{TINY} --run_dir whole --trainer.max_epochs 2")
    assert_same_run("whole", "run")


def test_files_that_are_not_a_runs_are_never_overwritten(capsys):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("data: {passes: 1}  # my notes")
    assert "not part of a lit_ppo run" in refusal(capsys, "--config mine/config.yaml --run_dir mine")
    assert "cannot be used" in refusal(capsys, "--run_dir mine/config.yaml")
    assert "my notes" in Path("mine/config.yaml").read_text()


def test_a_plain_trainers_checkpoint_resumes_on_the_command_line():
    train(trainer={"max_epochs": 1}, num_envs=2, rollout_steps=8, total_steps=48).save_checkpoint("plain.ckpt")
    fit("--ckpt_path plain.ckpt --run_dir run --wandb.mode disabled --evaluation.episodes 0")
    assert [row["env_steps"] for row in rows("run")] == [32, 48]
