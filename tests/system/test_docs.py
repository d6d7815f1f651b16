"""The manual's commands and code run as they are printed."""

import inspect
import os
import re
import runpy
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import stable_baselines3
import torch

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
pytest() { :; }
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def every_block(language):
    """Each block, named after its page and its section."""
    return [
        pytest.param(block, id=f"{Path(page).stem}: {section.splitlines()[0]}")
        for page in PAGES
        for section in re.split(r"^#+ (?=\w)", (ROOT / page).read_text(), flags=re.MULTILINE)
        for block in re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    ]


def block_with(text, page, language):
    (block,) = (block for block in blocks(page, language) if text in block)
    return block


def what_a_reader_has():
    """The files and runs that the pages take for granted."""
    Path("my_envs.py").write_text(
        "from tests.toy_envs import Offers as Robot\nfrom tests.toy_teams import Crew as MyGame\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\nfrom gymnasium.wrappers import TimeLimit\n"
        "Maze = lambda: TimeLimit(CartPoleEnv(), 50)\n"
        "mirror_observation = lambda obs: -obs\nmirror_action = lambda action: 1 - action"
    )
    for name in ("mine.yaml", "harder.yaml"):
        Path(name).write_text("data: {gamma: 0.9}")
    fit(f"{TINY} --run_dir RUN --trainer.max_epochs 1")


def commands(*shell_blocks):
    """The arguments that the blocks give to lit_ppo."""
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": "2"}
    for block in shell_blocks:
        run(["bash", "-c", RECORDERS + block], env=os.environ | slurm | {"LIT_PPO": str(ROOT)})
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    return [line.partition("-m lit_ppo ")[2] for line in lines]


def test_no_block_is_left_out():
    fences = sum((ROOT / page).read_text().count("```") for page in PAGES)
    assert 2 * sum(len(every_block(language)) for language in ("python", "yaml", "sh")) == fences


def test_the_trackers_commands_reach_a_server():
    with connected() as server:
        fit(f"{TINY} --run_dir RUN --trainer.max_epochs 2 --wandb.mode offline")
        online, sync = commands(block_with("sync", "docs/runs.md", "sh"))
        cli(f"{online} {SMALL['fit'].replace('--wandb.mode disabled', '')} --run_dir live")
        cli(sync)
        histories = {key[1]: own.history for key, own in server.runs.items()}
        assert histories == {"control": rows("live", timing=True), "lit_ppo": rows("RUN", timing=True)}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_a_pages_commands_run_at_a_small_size(page):
    what_a_reader_has()
    for call in commands(*blocks(page, "sh")):
        command = shlex.split(call)[0]
        if command == "fit" and "--ckpt_path" in call:
            cli(f"{call} --trainer.max_epochs 2")
            assert len(rows("RUN")) == 2
        elif "gravities.yaml" in call:
            cli(f"{call} {SMALL['fit']} --data.num_envs 4 --evaluation.episodes 1")
        elif command == "sync" or "online" in call:
            continue  # the test above has them
        elif re.search("overlays/ddp|trainer.devices", call):
            assert "2 ranks" in on_ranks(2, cli, f"{call} {SMALL['fit']} --trainer.devices 2 --trainer.num_nodes 1")
        elif command == "fit" and "runs/first" in call:  # its report needs the score
            cli(f"{call} {SMALL['fit']} --evaluation.episodes 1")
        else:
            cli(f"{call} {SMALL.get(command, '')}")


def test_the_way_from_ones_own_env_to_a_figure_works_in_an_empty_folder():
    _, tune, sweep, report = commands(blocks("docs/commands.md", "sh")[0])
    shutil.copy(ROOT / "examples/own_env.py", ".")
    start = Path("start.yaml")
    start.write_text(re.sub(r"env: [^,]+", "env: own_env.Reach", start.read_text()))
    small = "--data.total_steps 64 --data.rollout_steps 8 --evaluation.episodes 1 --wandb.mode disabled"
    for call in (f"{tune} {small} --trials 2 --fresh_seeds 1", f"{sweep} {small}", report):
        cli(call)
    assert Path("report/curves.pdf").read_bytes().startswith(b"%PDF")
    text = Path("report/report.md").read_text()
    assert "own_env.Reach" in Path("tuning/best.yaml").read_text()
    assert re.search(r"\| Default \| 5 \| .* \| baseline \|.*\n\| Tuned \| 5 \| .* \| (higher|lower|too close)", text)


def test_the_manuals_space_and_bounds_are_read():
    Path("space.yaml").write_text(block_with("low:", "docs/commands.md", "yaml"))
    cli(f"tune --space space.yaml {SMALL['tune']} --output out")
    assert "activation: " in Path("out/best.yaml").read_text()
    Path("bounds.yaml").write_text(block_with("CartPole", "docs/commands.md", "yaml"))
    cli("report out/finalists --bounds bounds.yaml")
    assert "| CartPole-v1 | 22 | 500 |" in Path("report/report.md").read_text()


def test_the_tutorials_penalty_is_in_the_loss_and_makes_the_updates_smaller():
    plain, _, penalised = commands(*blocks("docs/tutorial.md", "sh"))[:3]
    for call in (plain, penalised):
        cli(f"{call} --data.total_steps 4096 --evaluation.episodes 0 --wandb.mode disabled")
    first, second = rows("runs/first")[0], rows("runs/second")[0]
    assert second["loss/penalty"] == pytest.approx(3 * second["ppo/approx_kl"], rel=1e-2)
    assert second["ppo/approx_kl"] < first["ppo/approx_kl"] / 2


def test_the_config_for_people_who_switch_has_stable_baselines3s_defaults(config_of):
    Path("mine.yaml").write_text(blocks("docs/tutorial.md", "yaml")[0])
    config, theirs = config_of("--config mine.yaml"), inspect.signature(stable_baselines3.PPO).parameters
    table = re.findall(r"^\| `(\w+)` \|.*\| `(\w+)\.(\w+)` \|$", (ROOT / "docs/tutorial.md").read_text(), re.M)
    pairs = {name: config[section][key] for name, section, key in table if name in theirs}
    pairs |= {name: config["data"][name] for name in ("gamma", "gae_lambda")}
    pairs |= {name: config["model"][name] for name in ("learning_rate", "max_grad_norm", "target_kl")}
    assert len(pairs) > 10 and pairs == {name: theirs[name].default for name in pairs}


def test_the_site_builds_with_no_broken_link_and_every_public_name():
    for name in (
        "docs",
        "configs",
        "examples",
        "benchmarks",
        "src",
        "README.md",
        "CHANGELOG.md",
        "Makefile",
        "mkdocs.yml",
    ):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, name)
    run(["make", "--old-file=.venv/.installed-docs", "docs", f"BIN={Path(sys.executable).parent}"])
    reference = Path("build/site/docs/api/index.html").read_text()
    assert [name for name in lit_ppo.__all__ if f'id="lit_ppo.{name}"' not in reference] == []
    assert "The weight of the entropy bonus." in reference and Path("build/site/examples/own_env.py").exists()


@pytest.mark.parametrize("code", every_block("python"))
def test_a_script_runs_and_its_own_assertion_holds(code):
    assert code.splitlines()[-1].startswith("assert ")
    if "policy.onnx" in code:
        what_a_reader_has()
        for call in commands(block_with("policy.onnx", "docs/commands.md", "sh")):
            cli(call)
    Path("script.py").write_text(code)
    runpy.run_path("script.py", run_name="__main__")


# The envs that some configs are written for. The other blocks in commands.md are no configs, and are read above.
ENVS = {
    "info_keys": "--data.env tests.toy_envs.Counter",
    "Atari": "--data.env ALE/Pong-v5 --data.env_kwargs.frameskip 1 --evaluation.episodes 0",
    "shaping": "--data.env envpool:Go1JoystickFlatTerrain-v1 --evaluation.episodes 0",
    "magnet": "--data.env openspiel:kuhn_poker",
}


@pytest.mark.parametrize("config", [block for block in every_block("yaml") if not block.id.startswith("commands")])
def test_a_config_trains_and_logs_what_it_names(config):
    what_a_reader_has()
    Path("page.yaml").write_text(config.replace("energy", "t"))  # which that env reports
    env = next((options for word, options in ENVS.items() if word in config), "")
    fit(f"--config page.yaml {TINY} --data.total_steps 96 {env} --run_dir run")

    columns = {
        "energy": "eval/t",
        "clip_range:": "schedule/clip_range",
        "rnd:": "signal/rnd",
        "shaping:": "signal/shaping",
    }
    columns |= {f"{name}:": f"loss/{name}" for name in ("magnet", "distill", "symmetry")}
    assert {"loss/total", *(column for word, column in columns.items() if word in config)} <= rows("run")[-1].keys()


def test_the_critics_own_loss_is_the_one_that_is_trained():
    (call,) = commands(blocks("docs/extending.md", "sh")[0])
    cli(f"{call} {SMALL['fit']} --run_dir run")
    head = lit_ppo.load_agent("run/checkpoints/last.ckpt", trust=True).policy.value_head
    assert head.loss(torch.tensor([[1.0]]), torch.tensor([4.0])) == 3


def contracts(command, code=0):
    """Run a shell command in which `pytest` is this environment's."""
    prelude = f'set -e; pytest() {{ "{sys.executable}" -P -m pytest -p no:cacheprovider -v "$@"; }}\n'
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    return run(["bash", "-c", prelude + command], code, env=variables | {"LIT_PPO": str(ROOT)})


def test_the_contract_suites_run_on_a_users_files_and_only_where_they_fit():
    for name in ("own_memory.py", "own_signal.py"):
        shutil.copy(ROOT / "examples" / name, name)
    output = contracts(block_with("pytest", "docs/extending.md", "sh"))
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
