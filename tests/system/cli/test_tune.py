import csv
import importlib.util
import re
import signal
from pathlib import Path
from statistics import fmean

import optuna
import pytest
import yaml

from tests.experiments import Command
from tests.helpers import TINY, assert_same_run, cli, fit, refusal, rows

PAID = f"{TINY} --data.total_steps 64 --data.env tests.experiments.Paid --space space.yaml"
FEW = "--finalists 1 --fresh_seeds 1"


def trials(folder="out"):
    with Path(folder, "trials.csv").open() as file:
        return list(csv.DictReader(file))


def best(folder="out"):
    return yaml.safe_load(Path(folder, "best.yaml").read_text())


def test_fresh_seeds_choose_among_the_best_trials_and_give_the_score(capsys):
    """The trial that is luckiest on the search's seed pays least on any other."""
    choices = [{"pay": 1, "luck": 9}, {"pay": 3, "luck": 2}, {"pay": 2}]
    Path("space.yaml").write_text(yaml.safe_dump({"data.env_kwargs": choices}))
    cli(f"tune {PAID} --trials 7 --finalists 2 --fresh_seeds 2 --jobs 2 --output out")
    assert {float(own["eval/return"]) for own in trials()} == {10, 5, 2}
    assert best()["data"]["env_kwargs"] == {"pay": 3, "luck": 2}
    assert re.search(
        r"seeds \(1001, 1002\):\n#   trial-\d: 3 \[3, 3\]\n#   start: 0 ", Path("out/best.yaml").read_text()
    )
    assert len(list(Path("out/finalists").iterdir())) == 3 and "no better" not in capsys.readouterr().out
    assert not {"seed_everything", "run_dir"} & best().keys() and "clip_range" not in best()["model"]
    fit("--config out/best.yaml --seed_everything 1 --run_dir again")
    assert rows("again")[-1]["eval/return"] == 3


def test_a_trial_that_is_behind_the_median_stops_half_way():
    Path("space.yaml").write_text("data: {env_kwargs: {pay: {low: 0.0, high: 1.0}}}")
    cli(f"tune {PAID} --data.total_steps 320 --trials 10 {FEW} --output out")
    completed = []
    for trial in trials():
        pay = float(trial["data.env_kwargs.pay"])
        ordered = sorted(completed)
        is_behind = len(completed) >= 5 and pay < (ordered[len(ordered) // 2] + ordered[~(len(ordered) // 2)]) / 2
        assert (trial["state"], len(rows(f"out/trials/{trial['trial']}"))) == (
            ("pruned", 5) if is_behind else ("complete", 10)
        )
        completed += [] if is_behind else [pay]
    assert 5 < len(completed) < 10 and best()["data"]["env_kwargs"]["pay"] == max(completed)


def test_a_search_that_is_killed_ends_as_an_undisturbed_one():
    """There are trials enough for the sampler to model them, and the last kill is among the finalists."""
    options = f"{TINY} --data.env tests.experiments.Fatal --data.total_steps 128 --checkpoint.every_seconds 0"
    tune = f"tune {options} --evaluation.episodes 1 --trials 13 --finalists 2 --fresh_seeds 2"
    assert Command(f"{tune} --output calm", FATAL="SIGKILL group 0").wait() == 0
    total = Path("steps").stat().st_size
    Path("steps").unlink()
    kills = " ".join(str(round(share * total)) for share in (0.03, 0.3, 0.45, 0.6, 0.9))
    codes = [Command(f"{tune} --output out", FATAL=f"SIGKILL group {kills}").wait() for _ in range(6)]
    assert codes == [-signal.SIGKILL] * 5 + [0]
    assert trials() == trials("calm") and {own["state"] for own in trials()} == {"complete", "pruned"}
    assert len({own["model.learning_rate"] for own in trials()}) == 13
    assert Path("out/best.yaml").read_text() == Path("calm/best.yaml").read_text()
    for path in Path("calm").rglob("run.json"):
        assert_same_run(path.parent, Path("out", *path.parent.parts[1:]))

    assert "data.passes" not in trials()[0] and best()["data"]["passes"] == 2  # an option has set it
    winner, score = re.search(r"#   (trial-\d+): (\S+)", Path("out/best.yaml").read_text()).groups()
    fresh = [rows(f"out/finalists/{winner}/{seed}")[-1]["eval/return"] for seed in (1001, 1002)]
    assert float(score) == pytest.approx(fmean(fresh), rel=1e-3)


def test_trials_get_more_evaluation_episodes_unless_a_config_says_how_many(capsys):
    Path("mine.yaml").write_text("evaluation: {episodes: 3}")
    for options, episodes in {"": 50, "--config mine.yaml": 3}.items():
        with pytest.raises(SystemExit):
            cli(f"tune {options} --output out --print_config")
        assert yaml.safe_load(capsys.readouterr().out)["evaluation"]["episodes"] == episodes


def test_a_trial_that_alone_is_killed_is_resumed():
    options = f"{TINY} --data.env tests.experiments.Fatal --data.total_steps 64"
    assert Command(f"tune {options} --trials 1 {FEW} --output out", FATAL="SIGKILL run 40").wait() == 0
    assert [own["state"] for own in trials()] == ["complete"]


@pytest.mark.parametrize("storage", ["", "--storage sqlite:///shared.db"])
def test_two_processes_in_one_folder_share_the_trials(storage):
    Path("space.yaml").write_text("data.env_kwargs.pay: {low: 0.0, high: 1.0}")
    cli(f"tune {PAID} --trials 1 {FEW} {storage} --output out")
    commands = [Command(f"tune {PAID} --trials 7 {FEW} {storage} --output out") for _ in range(2)]
    assert [command.wait() for command in commands] == [0, 0]
    ended = re.findall(r"\] Trial (\d+) ", "".join(command.log.read_text() for command in commands))
    assert sorted(map(int, ended)) == list(range(1, len(trials()))) and len(trials()) in (7, 8)
    assert len({own["data.env_kwargs.pay"] for own in trials()}) == len(trials())
    assert best()["data"]["env_kwargs"]["pay"] == max(float(own["data.env_kwargs.pay"]) for own in trials())


def test_two_folders_share_a_database_and_other_settings_are_refused(capsys):
    Path("space.yaml").write_text("data.env_kwargs.pay: {low: 1, high: 1000}")
    tune = f"{PAID} {FEW} --storage sqlite:///shared.db"
    cli(f"tune {tune} --trials 2 --output first")
    cli(f"tune {tune} --trials 3 --output second --wandb.project other --seed_everything 0")
    assert [path.name for path in Path("second/trials").iterdir()] == ["2"]
    study = optuna.load_study(study_name="lit_ppo", storage="sqlite:///shared.db")
    assert study.best_params == {"data.env_kwargs.pay": best("second")["data"]["env_kwargs"]["pay"]}
    assert "data.total_steps was 64" in refusal(capsys, f"{tune} --data.total_steps 32 --output third", "tune")
    cli(f"tune {tune} --data.total_steps 32 --trials 1 --study shorter --output third")
    assert len(trials("third")) == 1
    assert "third has the runs of another study" in refusal(capsys, f"{tune} --output third", "tune")


def test_a_failed_trial_is_named_and_the_search_goes_on(capsys):
    Path("space.yaml").write_text("data.env_kwargs.breaks: [true, false]")
    cli(f"tune {PAID} --trials 5 {FEW} --output out")
    assert {(own["data.env_kwargs.breaks"], own["state"]) for own in trials()} == {
        ("true", "fail"),
        ("false", "complete"),
    }
    output = capsys.readouterr().out
    assert re.search(r"Trial \d failed: .*the cable came loose", output) and "no better than the starting" in output
    Path("space.yaml").write_text("data.env_kwargs.breaks: [true]")
    cli(f"tune {PAID} --trials 2 --output broken", code=1)
    assert "No trial has completed" in capsys.readouterr().err and not Path("broken/best.yaml").exists()


def test_under_a_cost_limit_a_trial_that_keeps_it_wins():
    Path("space.yaml").write_text("data.env_kwargs: [{pay: 9, cost: 3}, {pay: 2, cost: 1}]")
    cli(f"tune {PAID} --model.lagrangian.cost_limit 1 --trials 5 --finalists 2 --fresh_seeds 1 --output out")
    assert len(list(Path("out/finalists").iterdir())) == 3 and best()["data"]["env_kwargs"] == {"pay": 2, "cost": 1}


def test_a_paused_search_chooses_nothing_and_goes_on(capsys):
    Path("space.yaml").write_text("data.env_kwargs.pay: [1, 2]")
    cli(f"tune {PAID} --trials 2 {FEW} --output out --trainer.max_epochs 1")
    assert "paused" in capsys.readouterr().out and not Path("out/best.yaml").exists()
    cli(f"tune {PAID} --trials 2 {FEW} --output out")
    assert [own["state"] for own in trials()] == ["complete"] * 2 and best()


@pytest.mark.parametrize(
    ("space", "arguments", "cause"),
    [
        (
            "model.learning_rat: [1, 2]",
            "",
            "space.yaml: unknown key model.learning_rat. Did you mean model.learning_rate?",
        ),
        ("data.gamma: {low: 0.9, high: 0.5}", "", "empty range"),
        ("data.gamma: {low: 0.9, high: 1.5}", "", "data.gamma must be a number from 0"),
        ("data.passes: {low: 1.5, high: 4.5}", "", "data.passes must be a whole number"),
        ("model.signals.count.weight: {low: 0, high: 1}", "", "would only ever be 0 or 1"),
        ("data.gamma: [0.9]", "--ckpt_path a.ckpt", "--init_from"),
        ("data.gamma: [0.9]", "--trials 1000000", "--trials must be"),
        ("data.gamma: [0.9]", "--evaluation.episodes 0", "evaluation.episodes is 0"),
        ("data.gamma: [0.9]", "--storage nosuch://name", "--storage cannot be opened"),
        ("data.gamma: [0.9]", "--storage space.yaml", "--storage cannot be opened"),
        ("data.gamma: [0.9]", "--space missing.yaml", "missing.yaml cannot be read"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(space, arguments, cause, capsys):
    Path("space.yaml").write_text(space)
    assert cause in refusal(capsys, f"{PAID} --output out {arguments}", "tune")
    assert Path("space.yaml").read_text() == space


def test_without_optuna_the_extra_is_named(capsys, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "optuna is not installed. It needs the tune extra" in refusal(capsys, "--output out", "tune")
