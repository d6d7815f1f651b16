"""The loops as they are really built, in C++."""

import os
import shutil
from pathlib import Path

import pytest

from lit_ppo.runs.compiling import graphs
from tests.compiled import assert_close_runs, needs_a_compiler
from tests.forks import on_ranks
from tests.helpers import GPU, TINY, assert_same_run, fit, rows
from tests.system.cli.test_resume import STAIRS

pytestmark = needs_a_compiler

# The replay holds less than a batch after the first epoch, so both kinds of step meet in one run.
MUCH = (
    f"{TINY} --data.env tests.toy_envs.Picky --config overlays/gru --model.network.memory_size 4 --data.chunk_length 2 "
    "--data.replay '{min_size: 1, batch_size: 40, updates: 2, admit: all}' --config overlays/ewma --model.sil.coef 1 "
    "--model.lagrangian.cost_limit 7 --model.anneal_clip true --model.clip_range 0.01 --model.entropy_coef 0.01 "
    "--model.network.shared true --data.total_steps 192"
)


def note_builds(monkeypatch):
    built, compile = [], graphs._compile
    monkeypatch.setattr(graphs, "_compile", lambda *given: built.append(given[0].__name__) or compile(*given))
    return built


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
def test_it_agrees_with_eager_resumes_exactly_from_the_cache_and_shares_checkpoints(accelerator, capsys, monkeypatch):
    options = f"{MUCH} --trainer.accelerator {accelerator}"
    fit(f"{options} --run_dir eager")
    fit(f"{options} --run_dir compiled --model.compile true")
    said = "".join(capsys.readouterr())
    assert said.count("Compiling") == 4 and "eagerly" not in said  # acting, the values, PPO's updates and the replay's
    assert max(row["ppo/clip_fraction"] for row in rows("compiled")) > 0.1
    assert_close_runs("compiled", "eager")

    built = note_builds(monkeypatch)
    fit(f"{options} --run_dir resumed --model.compile true --trainer.max_epochs 3")
    shutil.copytree("resumed", "to_eager")
    fit("--ckpt_path resumed/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("resumed", "compiled")
    assert "gradient_steps" not in built and "eagerly" not in "".join(capsys.readouterr())

    fit("--ckpt_path to_eager/checkpoints/last.ckpt --trainer.max_epochs -1 --model.compile false")
    assert_close_runs("to_eager", "eager")


def test_muon_agrees_with_eager_and_resumes_exactly(capsys):
    options = f"{TINY} --model.optimizer muon --data.total_steps 128"
    fit(f"{options} --run_dir eager")
    fit(f"{options} --run_dir compiled --model.compile true")
    fit(f"{options} --run_dir resumed --model.compile true --trainer.max_epochs 2")
    fit("--ckpt_path resumed/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert "eagerly" not in "".join(capsys.readouterr())
    assert_close_runs("compiled", "eager")
    assert_same_run("resumed", "compiled")


def test_a_tensor_env_with_an_adaptive_rate_agrees_with_eager_and_resumes_exactly_on_two_ranks():
    options = (
        f"{TINY} {STAIRS} --config overlays/ddp --model.network.head beta --data.total_steps 256 "
        "--model.schedules.learning_rate adaptive_kl"
    )
    on_ranks(2, fit, f"{options} --run_dir eager")
    said = on_ranks(2, fit, f"{options} --run_dir compiled --model.compile true")
    assert said.count("Compiling") == 3 and "eagerly" not in said
    assert_close_runs("compiled", "eager")
    on_ranks(2, fit, f"{options} --run_dir resumed --model.compile true --trainer.max_epochs 2")
    on_ranks(2, fit, "--ckpt_path resumed/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("resumed", "compiled")


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
def test_another_seed_rate_and_length_build_nothing_and_the_cache_is_the_users(accelerator, monkeypatch, capsys):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    options = f"{TINY} --data.env examples.tensor_env.Pendulum --model.compile true --trainer.accelerator {accelerator}"
    fit(f"{options} --run_dir first")
    fit(f"{options} --run_dir eager --model.compile false")
    assert_close_runs("first", "eager")
    files = list(Path(os.environ["XDG_CACHE_HOME"]).glob("lit_ppo/compiled/*/lit_ppo/*"))
    assert files
    built = note_builds(monkeypatch)
    fit(f"{options} --run_dir second --seed_everything 77 --model.learning_rate 0.005 --data.total_steps 96")
    assert not {"_scan", "gradient_steps"} & set(built)

    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    fit(f"{options} --run_dir after_damage")
    assert_same_run("after_damage", "first")
    assert "eagerly" not in "".join(capsys.readouterr())
