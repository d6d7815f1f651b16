import shutil

import pytest
import torch

from tests.helpers import TINY, assert_equal, assert_same_run, checkpoint, fit, refusal, rows

FROM = "--init_from old/checkpoints/last.ckpt"
CREW = "--data.env tests.toy_teams.Mixed --config overlays/gru"


@pytest.mark.parametrize("options", ["--data.normalize_rewards true", CREW])
def test_weights_and_statistics_carry_over_and_nothing_else_does(options):
    fit(f"{TINY} {options} --run_dir old --trainer.max_epochs 3")
    limited = "--config overlays/lagrangian --config overlays/ewma --model.learning_rate 0"
    fit(f"{TINY} {options} {FROM} {limited} --run_dir new --seed_everything 1 --trainer.max_epochs 1")
    old, new = checkpoint("old"), checkpoint("new")
    weights = [name for name in old["state_dict"] if name.endswith(("weight", "bias"))]
    assert_equal(*([own["state_dict"][name] for name in weights] for own in (old, new)))
    name = next(name for name in old["state_dict"] if "inputs" in name and name.endswith("_extra_state"))
    assert torch.all(new["state_dict"][name][0] > old["state_dict"][name][0])  # the count goes on
    assert [row["env_steps"] for row in rows("new")] == [32] and new["run"]["id"] != old["run"]["id"]
    assert new["optimizer_states"][0]["state"][0]["step"] == 4
    assert rows("new")[0]["ppo/clip_fraction"] == 0  # the proximal policy starts from them too


def test_such_a_run_resumes_exactly_without_its_source(capsys):
    fit(f"{TINY} --run_dir old --trainer.max_epochs 1")
    fit(f"{TINY} {FROM} --run_dir whole")
    fit(f"{TINY} {FROM} --run_dir run --trainer.max_epochs 5")
    assert "init_from: None ->" in refusal(capsys, f"--ckpt_path old/checkpoints/last.ckpt {FROM}")
    shutil.rmtree("old")
    fit(f"{TINY} {FROM} --run_dir run")
    assert_same_run("whole", "run")
    assert "init_from: There is no checkpoint" in refusal(capsys, FROM)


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
