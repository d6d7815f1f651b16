import math
import os
from pathlib import Path

import pytest

from lit_ppo import PPO
from lit_ppo.rollout.evaluation import Score
from tests.helpers import TINY, checkpoint, fit

EVERY_EPOCH = f"{TINY} --checkpoint.every_seconds 0"


def give_scores(monkeypatch, returns, cost=0):
    """Make each evaluation give the next of `returns`."""
    scores = (Score({"return": value, "length": 1, "cost": cost}, ended=True) for value in returns)
    monkeypatch.setattr("lit_ppo.runs.callbacks.evaluation.score_episodes", lambda *_, **__: [next(scores)])


def steps_in(folder, name="last"):
    return checkpoint(folder, name)["data"]["history"]["env_steps"]


def test_best_is_the_best_evaluation_also_across_a_resume_and_a_fork(monkeypatch):
    give_scores(monkeypatch, [1, 5, 2, 3, 4, 1, 1, 1, 1, 1] + [4] * 10)
    fit(f"{TINY} --run_dir run --trainer.max_epochs 3")
    fit(f"{TINY} --run_dir run")
    fit("--ckpt_path run/checkpoints/last.ckpt --run_dir fork --data.total_steps 640")
    assert (steps_in("run", "best"), steps_in("run")) == (64, 320)
    assert (steps_in("fork", "best"), steps_in("fork")) == (64, 640)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


@pytest.mark.parametrize("change", ["", "--data.env_kwargs.max_episode_steps 9"])
def test_a_best_that_is_damaged_or_from_another_task_is_replaced(change, monkeypatch, capsys):
    give_scores(monkeypatch, [100, 1])
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1")
    if not change:
        Path("run/checkpoints/best.ckpt").write_text("damaged")
    fit(f"--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 2 {change}")
    assert steps_in("run", "best") == 64 and "The next evaluation replaces it" in capsys.readouterr().out


@pytest.mark.parametrize(("seconds", "saves"), [(0, 10), (1e6, 1)])
def test_last_is_saved_when_due_and_at_the_end(seconds, saves, monkeypatch):
    renamed, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: renamed.append(Path(new).name) or replace(old, new))
    fit(f"{TINY} --run_dir run --evaluation.episodes 0 --checkpoint.every_seconds {seconds}")
    assert renamed.count("last.ckpt") == saves and steps_in("run") == 320


def test_a_nan_from_the_env_stops_the_run_and_leaves_the_last_checkpoint_whole(capsys):
    fit(
        f"{EVERY_EPOCH} --run_dir run --data.env tests.toy_envs.Faulty --data.env_kwargs '{{field: reward, at: 40}}'", 1
    )
    assert capsys.readouterr().err == "Error: Env 0 returned NaN in its reward at step 40.\n"
    assert steps_in("run") == 64 and all(part.isfinite().all() for part in checkpoint("run")["state_dict"].values())


def test_a_nan_loss_is_named_even_when_an_evaluation_is_due(capsys, monkeypatch):
    loss = PPO.ppo_loss
    monkeypatch.setattr(
        PPO, "ppo_loss", lambda self, batch: loss(self, batch) * (math.nan if self.current_epoch else 1)
    )
    fit(f"{EVERY_EPOCH} --run_dir run --data.env Pendulum-v1", 1)
    assert "loss/total became NaN in epoch 2" in capsys.readouterr().err and steps_in("run") == 32


def test_a_bug_in_the_env_keeps_its_traceback(capsys):
    fit(f"{TINY} --data.env tests.toy_envs.Faulty --data.env_kwargs '{{field: raise, at: 3}}'", 1)
    message = capsys.readouterr().err
    assert "Traceback" in message and "the simulator broke" in message and "Raised in the step of env 0" in message
