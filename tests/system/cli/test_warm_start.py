import shutil

import pytest

from tests.helpers import TINY, assert_same_run, fit, refusal

FROM = "--init_from old/checkpoints/last.ckpt"
CREW = "--data.env tests.toy_teams.Mixed --config overlays/gru"


@pytest.mark.parametrize(
    ("source", "change", "cause"),
    [
        ("", "--data.env Acrobot-v1", "trained on observations Box"),
        (
            "--data.env tests.toy_envs.Sign",
            "--data.env tests.toy_envs.Aim",
            "actions Discrete(2), but data.env has Box",
        ),
        ("", "--model.network.hidden_sizes 9", "model.network.hidden_sizes [8], not [9]"),
        ("", "--data.normalize_rewards true", "data.normalize_rewards False, not True"),
        (CREW, "--data.multi_agent.method happo", "data.multi_agent.method mappo, but this run has happo"),
        (CREW, "--data.env tests.toy_teams.Crew", "the agents ['pilot_0'"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(source, change, cause, capsys):
    fit(f"{TINY} {source} --run_dir old --trainer.max_epochs 1 --evaluation.episodes 0")
    assert cause in refusal(capsys, f"{TINY} {source} {change} {FROM}")


def test_such_a_run_resumes_exactly_without_its_source(capsys):
    fit(f"{TINY} --run_dir old --trainer.max_epochs 1")
    fit(f"{TINY} {FROM} --run_dir whole")
    fit(f"{TINY} {FROM} --run_dir run --trainer.max_epochs 5")
    assert "init_from: None ->" in refusal(capsys, f"--ckpt_path old/checkpoints/last.ckpt {FROM}")
    shutil.rmtree("old")
    fit(f"{TINY} {FROM} --run_dir run")
    assert_same_run("whole", "run")
    assert "init_from: There is no checkpoint" in refusal(capsys, FROM)
