"""Evaluation on envs that never end, that are scarce, or that raise."""

from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import pytest
from pytorch_lightning.callbacks import ModelCheckpoint

from lit_ppo import PPO, Evaluation, RolloutDataModule
from lit_ppo.cli import main
from tests import toy_envs
from tests.forks import on_ranks
from tests.helpers import TINY, assert_same_run, checkpoint, cli, fit, make_trainer, rows, train

AUTO = f"{TINY} --evaluation.max_steps null --data.passes 1"
CONSTANT = f"{AUTO} --data.env tests.toy_envs.Constant"
ENDLESS = f"{CONSTANT} --data.env_kwargs.length 1e9"


def scores(folder="run"):
    return {row["env_steps"]: row["eval/return"] for row in rows(folder) if "eval/return" in row}


def test_endless_episodes_take_a_bounded_share_also_across_a_resume(capsys):
    options = f"{ENDLESS} --evaluation.episodes 1 --data.rollout_steps 1280 --data.total_steps 20480"
    fit(f"{options} --run_dir run")
    assert scores() == {2560: 10_000, 20480: 10_000}
    assert capsys.readouterr().out.count("were cut at 10,000 steps") == 1
    fit(f"{options} --run_dir paused --trainer.max_epochs 2")
    fit(f"{options} --run_dir paused")
    assert_same_run("run", "paused")
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 2")
    assert "2 of them were cut at --max_steps 10000;" in capsys.readouterr().out


def test_a_long_run_says_before_its_first_evaluation_that_no_episode_ends(capsys):
    fit(f"{ENDLESS} --data.total_steps 1e6 --data.rollout_steps 500 --trainer.max_epochs 3 --run_dir run")
    assert capsys.readouterr().out.count("No episode has ended in 1,000 steps") == 1 and not scores()


@pytest.mark.parametrize(
    "options",
    [
        "--evaluation.max_steps 1500",
        "--data.wrappers '[{class_path: gymnasium.wrappers.TimeLimit, max_episode_steps: 1500}]'",
    ],
)
def test_a_limit_that_is_given_is_played_to(options):
    fit(f"{ENDLESS} {options} --data.total_steps 64 --run_dir run")
    assert scores() == {32: 1500, 64: 1500}


def test_the_best_of_a_run_with_the_earlier_default_is_kept(capsys):
    fit(f"{AUTO} --evaluation.max_steps 100000 --trainer.max_epochs 1 --run_dir run")
    fit(f"{AUTO} --trainer.max_epochs 2 --run_dir run")
    assert "another task" not in capsys.readouterr().out


class Licensed(toy_envs.Constant):
    open: ClassVar = set()

    def __init__(self, licences=1, render_mode=None):
        if len(self.open) >= licences:
            raise RuntimeError("no free licence")
        self.open.add(self)
        super().__init__()

    def close(self):
        self.open.discard(self)


LICENSED = f"--data.env {__name__}.Licensed"


def test_an_env_that_can_exist_only_once_trains_resumes_and_is_tested(capsys):
    options = f"{TINY} {LICENSED} --data.num_envs 1 --data.total_steps 64 --evaluation.video true"
    fit(f"{options} --run_dir run --trainer.max_epochs 3")
    said = capsys.readouterr().out
    assert said.count("no free licence") == 1 and "evaluation.episodes" in said
    fit(f"{options} --run_dir run")
    assert len(rows("run")) == 4 and not scores() and "not exact" not in capsys.readouterr().out
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 3")
    assert "return  mean 5 " in capsys.readouterr().out
    cli(f"doctor {options} --steps 50")
    assert "will not be evaluated" in (said := capsys.readouterr().out) and "It will be exact" in said
    assert make_trainer().test(PPO(), RolloutDataModule(Licensed, num_envs=1), verbose=False) == [{"test/return": 5}]
    assert not Licensed.open


def test_with_few_licences_one_env_plays_all_episodes():
    options = "--data.env_kwargs.licences 6 --data.num_envs 4 --evaluation.episodes 4 --data.total_steps 128"
    fit(f"{TINY} {LICENSED} {options} --run_dir run")
    assert scores() == {64: 5, 128: 5} and not Licensed.open


def test_an_env_that_is_returned_again_is_left_to_training():
    env = toy_envs.Counter(length=10**6)
    train(None, Evaluation(), env=lambda: env, num_envs=1, rollout_steps=16, passes=1, total_steps=48)
    assert (env.episode, env.total) == (0, 48)


class Breaks(toy_envs.Constant):
    """While the file `broken` exists, the last rank's evaluation envs raise. Or those of a video do."""

    made = 0

    def __init__(self, in_video=False, last_rank=0, render_mode=None):
        super().__init__()
        is_extra, Breaks.made = Breaks.made >= 2, Breaks.made + 1
        self.breaks = bool(render_mode) if in_video else is_extra and toy_envs.rank() == last_rank

    def step(self, action):
        if self.breaks and Path("broken").exists():
            raise KeyError("the simulator broke")
        return super().step(action)

    def render(self):
        return gym.spaces.Box(0, 255, (8, 8, 3), "uint8").sample()

    def close(self):
        Breaks.made -= 1


BREAKS = f"{TINY} --data.env {__name__}.Breaks --data.total_steps 128 --run_dir run"


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("--evaluation.every_steps 1000", 128),
        ("--evaluation.every_steps 64", 64),
        ("--evaluation.every_steps 64 --evaluation.video true --data.env_kwargs.in_video true", 64),
    ],
)
def test_an_epoch_is_saved_before_its_evaluations_error_is_raised(options, steps, capsys):
    Path("broken").touch()
    fit(f"{BREAKS} {options}", code=1)
    said = capsys.readouterr().err
    assert 'raise KeyError("the simulator broke")' in said and f"at {steps} steps failed" in said
    assert checkpoint("run")["data"]["history"]["env_steps"] == rows("run")[-1]["env_steps"] == steps
    Path("broken").unlink()
    fit(f"{BREAKS} {options}")
    assert [row["env_steps"] for row in rows("run")] == [32, 64, 96, 128]


def test_a_plain_trainer_saves_first_too_even_below_its_min_epochs():
    Path("broken").touch()
    callbacks, trainer = (Evaluation(), ModelCheckpoint("saved")), {"enable_checkpointing": True, "min_epochs": 5}
    with pytest.raises(KeyError):
        train(None, *callbacks, trainer=trainer, env=Breaks, num_envs=2, rollout_steps=16, passes=1, total_steps=320)
    assert [path.name for path in Path("saved").iterdir()] == ["epoch=0-step=4.ckpt"]


def with_a_licence_short_on_one_rank():
    options = f"--config overlays/ddp --data.total_steps 128 --data.env_kwargs.licences {4 - 2 * toy_envs.rank()}"
    fit(f"{TINY} {LICENSED} {options} --run_dir scarce")
    assert not Licensed.open


def with_an_error_on_one_rank():
    code = main(f"fit {BREAKS} --config overlays/ddp --data.env_kwargs.last_rank 1".split())
    assert code == 1 or toy_envs.rank()


def test_ranks_skip_an_evaluation_together_and_save_together():
    said = on_ranks(2, with_a_licence_short_on_one_rank)
    assert said.count("no free licence") == 1 and len(rows("scarce")) == 2 and not scores("scarce")
    Path("broken").touch()
    assert 'raise KeyError("the simulator broke")' in on_ranks(2, with_an_error_on_one_rank)
    assert checkpoint("run")["data"]["history"]["env_steps"] == 64
