"""Unlike runs are not pooled, stale ones are not reused, and failed ones are counted."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.helpers import TINY, cli, fit, refusal, rows, run
from tests.system.tools.test_report import summary, write

SHORT = f"{TINY} --data.total_steps 64"
PENALISED = f"{SHORT} --model.extra_losses.penalty penalty.term"
TUNE = "--finalists 1 --fresh_seeds 1 --output out"


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def edit(weight, comment=""):
    """The loss reads its weight from a second file, which it imports only when it is called."""
    Path("weights.py").write_text(f"WEIGHT = {weight}  # {comment}\n")
    loss = "def term(batch, output, policy):\n    import weights\n    return weights.WEIGHT * output.value\n"
    Path("penalty.py").write_text(loss)
    for name in ("weights", "penalty"):
        sys.modules.pop(name, None)


def sizes(arguments="runs"):
    return sorted(int(row["Runs"]) for row in summary(arguments))


def test_an_edit_to_any_imported_file_separates_seeds_but_a_comment_does_not():
    for seed, (weight, comment) in enumerate([(1, ""), (1, "why"), (2, "")]):
        edit(weight, comment)
        fit(f"{PENALISED} --seed_everything {seed} --run_dir runs/{seed}")
    assert (sizes(), sizes("runs --ignore source")) == ([1, 2], [3])
    identity = json.loads(Path("runs/1/run.json").read_text())
    Path("runs/1/run.json").write_text(json.dumps({"id": identity["id"]}))  # as an older release left it
    assert (sizes(), sizes("runs/0 runs/1")) == ([1, 1, 1], [2])


@pytest.mark.parametrize(
    ("before", "is_pooled"),
    [
        ("--model.clip_range 0.1", False),
        ("--data.total_steps 640", False),
        ("--evaluation.deterministic false", False),
        ("--trainer.callbacks+ tests.helpers.Spy", False),
        ("edited", False),
        ("--evaluation.episodes 1 --checkpoint.every_seconds 0", True),
    ],
)
def test_a_change_on_a_resume_separates_the_run_and_its_forks(before, is_pooled):
    edit(2 if before == "edited" else 1)
    fit(f"{PENALISED} {before.replace('edited', '')} --run_dir runs/a --trainer.max_epochs 1")
    edit(1)
    fit(f"{PENALISED} --seed_everything 1 --run_dir runs/b")
    fit("--ckpt_path runs/a/checkpoints/last.ckpt --config runs/b/config.yaml --seed_everything 0 --run_dir runs/a")
    assert sizes() == ([2] if is_pooled else [1, 1])
    fit("--ckpt_path runs/a/checkpoints/last.ckpt --data.total_steps 96 --run_dir fork")
    changes = [json.loads(Path(own, "run.json").read_text())["changes"] for own in ("runs/a", "fork")]
    assert changes[1] == [*changes[0], {"key": "data.total_steps", "was": "64", "until": 64}]


def test_a_callback_that_may_change_the_result_separates_seeds():
    for seed, callback in enumerate(["[]", "[pytorch_lightning.callbacks.LearningRateMonitor]", "[tests.helpers.Spy]"]):
        fit(f"{SHORT} --seed_everything {seed} --trainer.callbacks {callback} --run_dir runs/{seed}")
    assert sizes() == [1, 2]


def test_a_sweep_reuses_a_run_only_if_it_matches(capsys):
    edit(1)
    sweep = f"{PENALISED} --output out --seeds 1-2"
    cli(f"sweep {sweep}")
    assert "data.total_steps 64, not 96" in refusal(capsys, f"{sweep} --data.total_steps 96", "sweep")
    assert "evaluation.max_steps 1000, not 5" in refusal(capsys, f"{sweep} --evaluation.max_steps 5", "sweep")
    edit(2)
    assert "before weights was edited" in refusal(capsys, sweep, "sweep")
    edit(1, "as it was")
    cli(f"sweep {sweep}")
    shutil.rmtree("out/2")
    fit(f"{PENALISED} --seed_everything 2 --run_dir out/2 --data.gamma 0.5")
    assert "out/2 has data.gamma 0.5" in refusal(capsys, sweep, "sweep")


def test_weights_that_were_replaced_between_two_seeds(capsys):
    for seed in (1, 2):
        fit(f"{SHORT} --seed_everything {seed} --run_dir pre/{seed}")
        shutil.copy(f"pre/{seed}/checkpoints/last.ckpt", "pre.ckpt")
        fit(f"{SHORT} --seed_everything {seed} --init_from pre.ckpt --run_dir runs/{seed}")
    assert sizes() == [1, 1]
    assert "before that was replaced" in refusal(capsys, f"{SHORT} --init_from pre.ckpt --output runs", "sweep")


SCRIPT = """
import sys, gymnasium as gym
from lit_ppo.cli import main
gym.register("Mine-v0", lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: {} * reward))
sys.exit(main())
"""


def test_the_script_that_registers_the_env_counts():
    for seed in (1, 2):
        Path("train.py").write_text(SCRIPT.format(seed))
        options = f"{SHORT} --data.env Mine-v0 --seed_everything {seed} --run_dir runs/{seed}"
        run([sys.executable, "train.py", "fit", *options.split()])
    assert sizes() == [1, 1]


def test_a_failed_run_starts_again_once_its_code_is_mended():
    edit("float('nan')")
    cli(f"sweep {PENALISED} --output out --seeds 1", code=1)
    edit(1)
    cli(f"sweep {PENALISED} --output out --seeds 1")
    assert len(rows("out/1")) == 2 and "failed" not in Path("out/report.md").read_text().split("\n\n")[1]


def test_a_search_is_not_continued_with_edited_code_or_configs_or_another_searchs_finalists(capsys):
    edit(1)
    Path("a.yaml").write_text("data: {gamma: 0.5}")
    Path("space.yaml").write_text("config: [a.yaml]")
    tune = f"{PENALISED} --space space.yaml {TUNE}"
    cli(f"tune {tune} --trials 1")
    edit(2)
    assert "weights was edited" in refusal(capsys, f"{tune} --trials 2", "tune")
    edit(1)
    Path("a.yaml").write_text("data: {gamma: 0.6}")
    assert "config 1 of the space was edited" in refusal(capsys, f"{tune} --trials 2", "tune")
    shutil.rmtree("out/trials")
    assert "runs of another study" in refusal(capsys, f"{tune} --trials 1 --study other", "tune")


def test_a_slurm_script_trains_the_configs_as_they_were():
    Path("a.yaml").write_text("data: {gamma: 0.5}")
    cli(f"sweep {SHORT} --grid config=a.yaml --seeds 1 --output out --slurm job.sh")
    Path("a.yaml").unlink()
    run(["bash", "-c", 'srun() { "$@"; }; . job.sh'], env=os.environ | {"SLURM_ARRAY_TASK_ID": "0"})
    assert yaml.safe_load(Path("out/config=a.yaml/1/config.yaml").read_text())["data"]["gamma"] == 0.5


def write_method(name, scores, gamma):
    for seed, score in enumerate(scores):
        write(f"runs/{name}/{seed}", [1] if score is None else [1, 1, score], seed, gamma=gamma)
        if score is None:
            Path(f"runs/{name}/{seed}/run.json").write_text('{"id": "a", "failed": "NaN"}')


@pytest.mark.parametrize(("failures", "chance", "verdict"), [(5, "0.5", "too close to tell"), (10, "0", "lower")])
def test_a_verdict_ranks_failed_runs_last(failures, chance, verdict):
    """Every finished run of the unstable method wins, so its chance is the share of them."""
    write_method("steady", range(10), gamma=0.9)
    write_method("unstable", [None] * failures + [100] * (10 - failures), gamma=0.5)
    assert summary("runs --baseline steady")[1]["Notes"] == f"{failures} of 10 runs failed"
    line = next(own for own in Path("report/report.md").read_text().splitlines() if f"({failures} failed)" in own)
    assert f"| {chance} [" in line and f"{verdict}, with {failures} failed runs ranked last" in line


DIES = """
import os, sys, gymnasium as gym
def make(how):
    if how == "start" and "--seed_everything=2" in sys.orig_argv:
        raise RuntimeError("no licence")
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformReward(env, lambda reward: os.kill(os.getpid(), 9)) if how == "killed" else env
"""


def test_a_run_that_is_killed_or_never_begins_is_counted_by_any_later_report():
    Path("dies.py").write_text(DIES)
    cli(f"sweep {SHORT} --data.env dies.make --grid data.env_kwargs.how=killed,start --seeds 1-2 --output out", code=1)
    assert [row["Notes"] for row in summary("out")] == ["2 of 2 runs failed", "1 of 2 runs failed"]
