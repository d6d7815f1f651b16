import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from lit_ppo.runtime.storage.run_folder import RunFolder
from tests.forks import on_ranks
from tests.helpers import TINY, assert_same_run, checkpoint, fit, refusal, rows, run, train

# A ring that wraps round before the stop, and again after it.
SIL = "--data.replay '{capacity: 70, min_size: 20, batch_size: 16, updates: 3, admit: all}'"
EVERYTHING = (
    "--data.normalize_rewards true --model.anneal_clip true --model.value_clip 0.2 --model.huber_delta 1 "
    "--model.entropy_coef 0.01 --model.target_kl 1e-5 --model.network.shared true --evaluation.deterministic false "
    "--config overlays/gru --data.chunk_length 5 --data.whole_episodes true --model.network.layer_norm true "
    f"{SIL} --config overlays/ewma --model.ewma.advantage_decay 0.5 --model.lagrangian.cost_limit 3 "
    "--evaluation.every_steps 200"
)
PICKY = "--data.env tests.toy_envs.Picky --data.env_kwargs.source method --data.vectorization async"
CREW = (
    "--data.env tests.toy_teams.Mixed --data.critic_keys secret --data.multi_agent.agent_ids true "
    "--model.network.shared false --model.lagrangian.cost_limit 11 --model.lagrangian.multiplier_init 0.5"
)
# A feature with state of its own adds a row here. Episodes are short, so that resumes fall inside later ones.
RUNS = {
    "cartpole": "",
    "pendulum": "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 30",
    "lunarlander": "--data.env LunarLander-v3 --data.rollout_steps 64 --data.total_steps 1280",
    "hopper": "--data.env Hopper-v5",
    "int keys in env_kwargs": "--data.env tests.toy_envs.PaysByTable --data.env_kwargs.table '{0: 1, 1: 5, x: .nan}'",
    "bf16": "--trainer.precision bf16-mixed",
    "another optimiser": "--model.optimizer RMSprop",
    "memory": "--config cartpole_memory --data.total_steps 320 --data.chunk_length 5 --model.network.memory_layers 2",
    "masks": "--data.env Taxi-v4 --data.env_kwargs.max_episode_steps 30",
    "whole episodes": "--data.whole_episodes true",
    "self-imitation": f"{SIL} --data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 21",
    "uniform replay": "--config overlays/sil --data.replay.alpha 0 --data.sign_rewards true",
    "costs": "--data.env tests.toy_envs.Offers --data.env_kwargs.length 21 --model.lagrangian.cost_limit 5",
    "async": "--data.vectorization async",
    "minigrid": "--data.env MiniGrid-DoorKey-5x5-v0 --data.env_kwargs.max_steps 30 --data.vectorization async",
    "atari": (
        "--config pong --data.env_kwargs '{repeat_action_probability: 0.25, max_num_frames_per_episode: 150}' "
        "--data.vectorization sync --data.rollout_steps 8 --data.total_steps 160 --data.passes 1 "
        "--evaluation.every_steps 1000"
    ),
    "everything": f"{EVERYTHING} {PICKY}",
    "everything on two ranks": f"{EVERYTHING} {PICKY} --trainer.devices 2 --data.total_steps 640",
    "mujoco on two ranks": "--data.env Hopper-v5 --config overlays/lstm --trainer.devices 2 --data.total_steps 640",
    **{
        f"{method} with everything on two ranks": (
            f"{EVERYTHING} {CREW} --data.multi_agent.method {method} --data.vectorization async --trainer.devices 2 "
            f"--data.total_steps 640 --data.whole_episodes {method == 'happo'}"
        )
        for method in ("ippo", "happo")
    },
    "particles": "--config speaker_listener --data.num_envs 2 --data.rollout_steps 16 --data.total_steps 320",
    "three ranks": "--trainer.devices 3 --data.total_steps 960",  # with two, the order of a sum cannot matter
    "gpu": pytest.param(
        f"{EVERYTHING} --trainer.accelerator gpu --trainer.deterministic true",
        marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    ),
}
LAST = "--ckpt_path run/checkpoints/last.ckpt"
FINISH = f"{LAST} --trainer.max_epochs -1"


@pytest.fixture
def paused():
    fit(f"{TINY} --run_dir run --trainer.max_epochs 5")


@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_five_epochs_a_stop_and_five_more_equal_ten(options):
    start = fit
    if devices := re.search(r"devices (\d)", options):
        # Lightning starts one row's ranks itself. Unlike forks, they differ in the order of their sets.
        start = run if "happo" in options else partial(on_ranks, int(devices[1]), fit)
    start(f"{TINY} {options} --run_dir whole")
    start(f"{TINY} {options} --run_dir run --trainer.max_epochs 5")
    start(FINISH)
    assert len(rows("run")) == 10
    assert_same_run("whole", "run")


def test_every_compatible_feature_at_once_trains_and_resumes_exactly_on_two_ranks():
    """A shared network cannot go with a central critic, nor `model.compile` with several ranks."""
    options = (
        f"{TINY} {EVERYTHING} {CREW} --data.multi_agent.method mappo --data.vectorization async --trainer.devices 2 "
        "--data.total_steps 640 --data.sign_rewards true --trainer.precision bf16-mixed --wandb.mode offline "
        "--model.network.encoder tests.ranks.Joining --model.extra_losses.pull tests.test_extra_losses.Pull"
    )
    on_ranks(2, fit, f"{options} --run_dir whole")
    on_ranks(2, fit, f"{options} --run_dir run --trainer.max_epochs 5")
    assert "not exact" not in on_ranks(2, fit, FINISH)
    assert_same_run("whole", "run")
    last, state = rows("run")[-1], checkpoint("run")["state_dict"]
    assert all(last[name] != 0 for name in ("loss/pull", "loss/cost_value", "loss/policy/gunner", "sil/stored_steps"))
    assert "loss/sil" in last and state["ewma.averages.0.total"] > 1 and state["policy.policies.0.saw_masks"]


def test_stopping_after_every_epoch_changes_nothing():
    fit(f"{TINY} {EVERYTHING} --run_dir whole")
    for epochs in range(1, 11):
        fit(f"{TINY} {EVERYTHING} --run_dir run --trainer.max_epochs {epochs}")
    assert_same_run("whole", "run")
    seconds = [row["time/seconds"] for row in rows("run", timing=True)]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    ("env", "change", "reason"),
    [
        ("tests.toy_envs.Unseeded", "", "replaying an episode gave another result"),
        ("tests.toy_envs.vector --data.env_kwargs.mode SameStep", "", "comes as a VectorEnv"),
        (
            "CartPole-v1 --config overlays/lstm --data.chunk_length 4",
            "--data.num_envs 1",
            "has 2 envs a rank and this run has 1",
        ),
    ],
)
def test_envs_that_cannot_be_restored_start_new_episodes_and_it_says_so_once(env, change, reason, capsys):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 5 --data.env {env}")
    fit(f"{FINISH} {change}")
    output = capsys.readouterr().out
    assert output.count("new episodes start") == 1 and reason in output and rows("run")[-1]["env_steps"] == 320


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
    assert "data.gamma: 0.99 -> 0.5" in message and "seed_everything: 0 -> 1" in message and "wandb" not in message


def test_an_option_beside_ckpt_path_is_applied_in_the_optimiser_printed_and_kept(paused, capsys):
    fit(f"{LAST} --model.learning_rate 1e-5 --trainer.max_epochs 6")
    assert "model.learning_rate: 0.001 -> 1e-05" in capsys.readouterr().out
    assert checkpoint("run")["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.5e-5)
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
    fit(f"{TINY} --run_dir run")
    fit(f"{TINY} --run_dir whole")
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
