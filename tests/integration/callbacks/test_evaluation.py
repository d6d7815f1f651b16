import pytest
import torch

from lit_ppo import Evaluation
from lit_ppo.tools.experiments.pruning import Pruning
from tests import toy_envs
from tests.helpers import TINY, assert_equal, assert_same_run, checkpoint, fit, rows, train

BY_DEFAULT = f"{TINY} --evaluation.max_steps null --data.env tests.toy_envs.Constant"  # ten epochs of 32 steps


def evaluated_at(folder="run"):
    return [row["env_steps"] for row in rows(folder) if "eval/return" in row]


def test_an_endless_episode_is_cut_with_a_message_and_training_goes_on(capsys):
    endless = "--data.env tests.toy_envs.Constant --data.env_kwargs.length 1e9"
    fit(f"{TINY} --run_dir run {endless} --evaluation.max_steps 37")
    assert [row["eval/return"] for row in rows("run")] == [37] * 10
    assert "2 of 2 evaluation episodes were cut at 37 steps" in capsys.readouterr().out


def test_evaluation_runs_every_so_many_steps_and_at_the_end():
    fit(f"{TINY} --run_dir run --evaluation.every_steps 120")
    assert evaluated_at() == [128, 256, 320]


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (4, [32, 64, 96, 128, 160, 192, 224, 256, 288, 320]),  # two episodes play a quarter of an epoch's steps
        (10, [32, 128, 224, 320]),  # 80 steps of training make up for them
        (12, [32, 128, 320]),  # one more would make it 96 steps played to 320 trained
    ],
)
def test_by_default_it_plays_at_most_a_fifth_of_the_steps_also_across_a_resume(length, expected):
    options = f"{BY_DEFAULT} --data.env_kwargs.length {length}"
    fit(f"{options} --run_dir run")
    assert evaluated_at() == expected
    fit(f"{options} --run_dir paused --trainer.max_epochs 5")
    fit(f"{options} --run_dir paused")
    assert_same_run("run", "paused")


def test_one_long_episode_counts_for_the_calls_that_it_takes():
    """The episodes play 101 steps, but in 100 calls, in which two envs would train on 200."""
    sizes = "--data.rollout_steps 100 --data.total_steps 2400"
    fit(f"{BY_DEFAULT} --data.env tests.toy_envs.LengthBySeed {sizes} --run_dir run")
    assert evaluated_at() == [400, 1200, 2400]


def test_a_trial_is_always_evaluated_half_way():
    pruning = f"{{class_path: {Pruning.__module__}.Pruning, init_args: {{cutoffs: []}}}}"
    fit(f"{BY_DEFAULT} --data.env_kwargs.length 50 --trainer.callbacks+ '{pruning}' --run_dir run")
    assert evaluated_at() == [32, 160, 320]


def test_a_run_of_an_earlier_release_goes_on_at_each_tenth():
    options = f"{BY_DEFAULT} --data.env_kwargs.length 50 --run_dir run"
    fit(f"{options} --trainer.max_epochs 1")
    saved = checkpoint("run")
    del saved["callbacks"]["Evaluation"]  # those releases saved nothing of it here
    torch.save(saved, "run/checkpoints/last.ckpt")
    fit(f"{options} --trainer.max_epochs 3")
    fit(options)
    assert evaluated_at() == list(range(32, 321, 32))


@pytest.mark.parametrize(("training_envs", "episodes", "expected"), [(8, 10, 10), (8, 100, 50), (4, 10, 4)])
def test_episodes_are_played_side_by_side_unless_envs_may_be_scarce(training_envs, episodes, expected):
    made = []

    def make():
        made.append(toy_envs.Constant())
        return made[-1]

    train(None, Evaluation(episodes=episodes), env=make, num_envs=training_envs, rollout_steps=8, total_steps=32)
    assert len(made) == training_envs + expected


@pytest.mark.parametrize("env", ["Pendulum-v1", "tests.toy_envs.GlobalRandom"])
def test_training_and_its_statistics_are_the_same_with_it_on_and_off(env):
    options = f"{TINY} --data.env {env} --data.normalize_rewards true --evaluation.deterministic false"
    options += " --data.total_steps 128"
    fit(f"{options} --run_dir on")
    fit(f"{options} --run_dir off --evaluation.episodes 0")
    assert_equal(checkpoint("on")["state_dict"], checkpoint("off")["state_dict"])
    evaluated = rows("on")
    assert all(row.pop("eval/return") is not None for row in evaluated) and evaluated == rows("off")
