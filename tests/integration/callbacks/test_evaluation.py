import pytest

from tests.helpers import TINY, assert_equal, checkpoint, fit, rows


def test_an_endless_episode_is_cut_with_a_message_and_training_goes_on(capsys):
    endless = "--data.env tests.toy_envs.Constant --data.env_kwargs.length 1e9"
    fit(f"{TINY} --run_dir run {endless} --evaluation.max_steps 37")
    assert [row["eval/return"] for row in rows("run")] == [37] * 10
    assert "2 of 2 evaluation episodes were cut at 37 steps" in capsys.readouterr().out


def test_evaluation_runs_every_so_many_steps_and_at_the_end():
    fit(f"{TINY} --run_dir run --evaluation.every_steps 120")
    assert [row["env_steps"] for row in rows("run") if "eval/return" in row] == [128, 256, 320]


@pytest.mark.parametrize("env", ["Pendulum-v1", "tests.toy_envs.GlobalRandom"])
def test_training_and_its_statistics_are_the_same_with_it_on_and_off(env):
    options = f"{TINY} --data.env {env} --data.normalize_rewards true --evaluation.deterministic false"
    options += " --data.total_steps 128"
    fit(f"{options} --run_dir on")
    fit(f"{options} --run_dir off --evaluation.episodes 0")
    assert_equal(checkpoint("on")["state_dict"], checkpoint("off")["state_dict"])
    evaluated = rows("on")
    assert all(row.pop("eval/return") is not None for row in evaluated) and evaluated == rows("off")
