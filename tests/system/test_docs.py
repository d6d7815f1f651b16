"""The manual's commands and code run as they are printed."""

import inspect
import os
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import stable_baselines3

import lit_ppo
from tests import helpers
from tests.forks import on_ranks
from tests.helpers import ROOT, TINY, fit, rows, run
from tests.mock_wandb import connected

cli = partial(helpers.cli, trusts_the_tests=False)  # the manual's commands need no --trust
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
SMALL = {
    "fit": f"{TINY} --data.total_steps 32 --evaluation.episodes 0",
    "sweep": f"{TINY} --data.total_steps 64 --evaluation.episodes 1",
    "tune": f"{TINY} --data.total_steps 32 --evaluation.episodes 1 --trials 2 --finalists 1 --fresh_seeds 1",
    "test": "--episodes 2",
    "export": "--episodes 2",
    "doctor": "--steps 60 --data.num_envs 2",
}
# Bash expands each block, and these note what it would have started. Any other program really runs.
RECORDERS = """
set -e
python() { printf '%q ' "$@" >> calls; echo >> calls; }
torchrun() { python "$@"; }
sbatch() { :; }
srun() { "$@"; }
make() { command make --dry-run --directory "$LIT_PPO" "$@"; }
python3() { mkdir -p .venv/bin; touch .venv/bin/activate; }
pip() { test -f "${2%%[*}/pyproject.toml"; }
wandb() { python -m wandb "$@"; }
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(page):
    exec(blocks(page, "python")[0], scope := {})
    return scope


def what_a_reader_has():
    """The files and runs that the pages take for granted."""
    Path("my_envs.py").write_text(
        "from tests.toy_envs import Offers as Robot\nfrom tests.toy_teams import Crew as MyGame\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\nfrom gymnasium.wrappers import TimeLimit\n"
        "Maze = lambda: TimeLimit(CartPoleEnv(), 50)"
    )
    for name in ("mine.yaml", "harder.yaml"):
        Path(name).write_text("data: {gamma: 0.9}")
    fit(f"{TINY} --run_dir RUN --trainer.max_epochs 1")
    for name in ("maze", "maze-lstm"):
        shutil.copytree("RUN", f"runs/{name}")


def commands(page):
    """The arguments that the page's shell blocks give to Python."""
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": "2"}
    for block in blocks(page, "sh"):
        run(["bash", "-c", RECORDERS + block], env=os.environ | slurm | {"LIT_PPO": str(ROOT)})
    return Path("calls").read_text().splitlines()


def test_the_wandb_pages_commands_reach_a_server():
    with connected() as server:
        fit(f"{TINY} --run_dir RUN --trainer.max_epochs 2 --wandb.mode offline")
        online, theirs, ours = commands("docs/wandb.md")
        cli(f"{online.removeprefix('-m lit_ppo')} {SMALL['fit'].replace('--wandb.mode disabled', '')} --run_dir live")
        run([sys.executable, *shlex.split(theirs)])
        histories = {key[1]: own.history for key, own in server.runs.items()}
        assert histories == {"control": rows("live", timing=True), "lit_ppo": rows("RUN", timing=True)}
        fit("--ckpt_path RUN/checkpoints/last.ckpt --trainer.max_epochs 3")
        cli(ours.removeprefix("-m lit_ppo"))
        assert [own.history for key, own in server.runs.items() if key[1] == "lit_ppo"] == [rows("RUN", timing=True)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "-m lit_ppo" in "".join(blocks(page, "sh")) and page != "docs/wandb.md"]
)
def test_a_pages_commands_run_at_a_small_size(page):
    what_a_reader_has()
    calls = [line.partition("-m lit_ppo ")[2] for line in commands(page)]
    assert any(calls)
    for call in filter(None, calls):
        command = shlex.split(call)[0]
        if command == "fit" and "--ckpt_path" in call:
            cli(f"{call} --trainer.max_epochs 2")
            assert len(rows("RUN")) == 2
        elif "gravities.yaml" in call:
            cli(f"{call} {SMALL['fit']} --data.num_envs 4 --evaluation.episodes 1")
        elif command == "sync":
            with connected():
                cli(call)
        elif re.search("overlays/ddp|trainer.devices", call):
            assert "2 ranks" in on_ranks(2, cli, f"{call} {SMALL['fit']} --trainer.devices 2 --trainer.num_nodes 1")
        elif command == "fit" and re.search("eval/return|runs/first", call):  # a callback or a report needs the score
            cli(f"{call} {SMALL['fit']} --evaluation.episodes 1")
        else:
            cli(f"{call} {SMALL.get(command, '')}")


def test_the_way_from_ones_own_env_to_a_figure_works_in_an_empty_folder():
    run(["bash", "-c", RECORDERS + blocks("docs/experiments.md", "sh")[0]])
    shutil.copy(ROOT / "examples/own_env.py", ".")
    start = Path("start.yaml")
    start.write_text(re.sub(r"env: [^,]+", "env: own_env.Reach", start.read_text()))  # as the page says to
    small = "--data.total_steps 64 --data.rollout_steps 8 --evaluation.episodes 1 --wandb.mode disabled"
    tune, sweep, report = (line.removeprefix("-m lit_ppo") for line in Path("calls").read_text().splitlines())
    for call in (f"{tune} {small} --trials 2 --fresh_seeds 1", f"{sweep} {small}", report):
        cli(call)
    assert Path("report/curves.pdf").read_bytes().startswith(b"%PDF")
    text = Path("report/report.md").read_text()
    assert "own_env.Reach" in Path("tuning/best.yaml").read_text()
    assert re.search(r"\| Default \| 5 \| .* \| baseline \|.*\n\| Tuned \| 5 \| .* \| (higher|lower|too close)", text)


def test_the_manuals_space_and_bounds_are_read():
    Path("space.yaml").write_text(blocks("docs/experiments.md", "yaml")[0])
    cli(f"tune --space space.yaml {SMALL['tune']} --output out")
    assert "activation: " in Path("out/best.yaml").read_text()
    Path("bounds.yaml").write_text(blocks("docs/reports.md", "yaml")[0])
    cli("report out/finalists --bounds bounds.yaml")
    assert "| CartPole-v1 | 22 | 500 |" in Path("report/report.md").read_text()


def test_the_tutorials_penalty_is_in_the_loss_and_makes_the_updates_smaller():
    plain, _, penalised = (line.removeprefix("-m lit_ppo") for line in commands("docs/tutorial.md")[:3])
    for call in (plain, penalised):
        cli(f"{call} --data.total_steps 4096 --evaluation.episodes 0 --wandb.mode disabled")
    first, second = rows("runs/first")[0], rows("runs/second")[0]
    assert second["loss/penalty"] == pytest.approx(3 * second["ppo/approx_kl"], rel=1e-2)
    assert second["ppo/approx_kl"] < first["ppo/approx_kl"] / 2


def test_the_config_for_people_who_switch_has_stable_baselines3s_defaults(config_of):
    Path("mine.yaml").write_text(blocks("docs/switching.md", "yaml")[0])
    config, theirs = config_of("--config mine.yaml"), inspect.signature(stable_baselines3.PPO).parameters
    table = re.findall(r"^\| `(\w+)` \|.*\| `(\w+)\.(\w+)` \|$", (ROOT / "docs/switching.md").read_text(), re.M)
    pairs = {name: config[section][key] for name, section, key in table if name in theirs}
    assert len(pairs) > 10 and pairs == {name: theirs[name].default for name in pairs}


def test_the_site_builds_with_no_broken_link_and_every_public_name():
    for name in ("docs", "examples", "benchmarks", "src", "README.md", "CHANGELOG.md", "Makefile", "mkdocs.yml"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, name)
    run(["make", "--old-file=.venv/.installed-docs", "docs", f"BIN={Path(sys.executable).parent}"])
    reference = Path("build/site/docs/api/index.html").read_text()
    assert [name for name in lit_ppo.__all__ if f'id="lit_ppo.{name}"' not in reference] == []
    assert "The weight of the entropy bonus." in reference and Path("build/site/examples/own_env.py").exists()


def test_the_readmes_example_learns_with_the_defaults_and_a_plain_trainer():
    scope = example("README.md")
    assert scope["trainer"].callback_metrics["episode/return"] > 200  # a random policy gets 22
    assert scope["action"] in (0, 1) and 100 < scope["value"] < 220  # at most 1 / (1 - 0.995), give or take


def test_the_other_examples_run():
    assert example("docs/environments.md")["roller"].episodes.kept
    assert example("docs/networks.md")["trainer"].lightning_module.policy.actor.encoder.size == 256
    assert example("docs/self-imitation.md")["steps"]["obs"].shape == (32, 4)
    assert example("docs/sets-and-graphs.md")["action"] in (0, 1)
    assert example("docs/tensor-envs.md")["trainer"].callback_metrics["episode/distance"] > 0
    assert example("docs/fine-tuning.md")["model"].frozen_parts
    assert example("docs/games.md")["env"].game_state.is_terminal()
    scope = example("docs/several-agents.md")
    assert list(scope["actions"]) == list(scope["values"]) == scope["env"].agents


def test_the_lightning_pages_example_stops_early_with_a_good_policy():
    scope = example("docs/lightning.md")
    assert scope["trainer"].early_stopping_callback.stopped_epoch > 0
    assert scope["scores"]["test/return"] > 100  # a random policy gets 22
    assert Path(scope["trainer"].checkpoint_callback.best_model_path).is_file()
    assert scope["agent"].act([0.0, 0.0, 0.1, 1.0]) == 1  # a pole that falls to the right needs a push to the right


@pytest.mark.parametrize(
    ("page", "columns"),
    [
        ("docs/algorithms.md", {"schedule/entropy_coef", "schedule/clip_range"}),
        ("docs/environments.md", {"episode/t", "eval/t"}),
    ],
)
def test_a_pages_config_gives_the_columns_that_it_promises(page, columns):
    Path("page.yaml").write_text(blocks(page, "yaml")[0].replace("energy", "t"))  # which this env reports
    fit(f"--config page.yaml {TINY} --data.env tests.toy_envs.Counter --data.total_steps 96 --run_dir run")
    assert columns <= rows("run")[-1].keys()


def contracts(command, code=0):
    """Run a shell command in which `pytest` is this environment's."""
    prelude = f'set -e; pytest() {{ "{sys.executable}" -P -m pytest -p no:cacheprovider -v "$@"; }}\n'
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    return run(["bash", "-c", prelude + command], code, env=variables | {"LIT_PPO": str(ROOT)})


def test_the_contract_suites_run_on_a_users_files_and_only_where_they_fit():
    for name in ("own_memory.py", "own_signal.py"):
        shutil.copy(ROOT / "examples" / name, name)
    output = contracts(blocks("docs/testing.md", "sh")[0])
    assert set(re.findall(r"test_(\w+)\.py::\w+\[(\w+)\] PASSED", output)) == {
        ("memory", "LRU"),
        ("training", "LRU"),
        ("reward_signal", "Curiosity"),
        ("loss_term", "Curiosity"),
        ("training", "Curiosity"),
    }
    assert "SKIPPED" not in output


def test_the_contract_suites_report_a_users_fault_on_the_users_env():
    Path("mine.py").write_text(
        "def term(batch, output, policy):\n"
        "    return (output.value * batch.step.obs['obs'][..., 3]).mean()\n"  # the default env has only three numbers
    )
    output = contracts('pytest "$LIT_PPO/tests/contracts" --plugin mine.term --plugin-env CartPole-v1', code=1)
    assert "Padding and filler steps count in the loss" in output and " 1 failed, 5 passed" in output
    assert "cannot import 'mine.Missing'" in contracts(
        'pytest "$LIT_PPO/tests/contracts" --plugin mine.Missing', code=4
    )
