import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from lit_ppo.cli.config_file import parse_yaml
from lit_ppo.cli.parser import key_types
from tests.forks import on_ranks
from tests.helpers import ROOT, TINY, cli, fit, rows, run

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
SMALL = {
    "fit": f"{TINY} --data.total_steps 32 --evaluation.episodes 0",
    "test": "--episodes 2",
    "doctor": "--steps 60 --data.num_envs 2",
}
# Bash expands each block, and these note what it would have started. Any other program really runs.
RECORDERS = """
set -e
python() { printf '%q ' "$@" >> calls; echo >> calls; }
torchrun() { python "$@"; }
srun() { "$@"; }
make() { command make --dry-run --directory "$LIT_PPO" "$@"; }
python3() { mkdir -p .venv/bin; touch .venv/bin/activate; }
pip() { test -f "${2%%[*}/pyproject.toml"; }
wandb() { test "$1" = sync; }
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


@pytest.mark.parametrize("page", [page for page in PAGES if "-m lit_ppo" in "".join(blocks(page, "sh"))])
def test_a_pages_commands_run_at_a_small_size(page):
    what_a_reader_has()
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": "2"}
    for block in blocks(page, "sh"):
        run(["bash", "-c", RECORDERS + block], env=os.environ | slurm | {"LIT_PPO": str(ROOT)})
    calls = [line.partition("-m lit_ppo ")[2] for line in Path("calls").read_text().splitlines()]
    assert any(calls)
    for call in filter(None, calls):
        command = shlex.split(call)[0]
        if command == "fit" and "--ckpt_path" in call:
            cli(f"{call} --trainer.max_epochs 2")
            assert len(rows("RUN")) == 2
        elif re.search("overlays/ddp|trainer.devices", call):
            assert "2 ranks" in on_ranks(2, cli, f"{call} {SMALL['fit']} --trainer.devices 2 --trainer.num_nodes 1")
        else:
            cli(f"{call} {SMALL.get(command, '')}")


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", (ROOT / page).read_text())
    ):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], target


def test_the_source_files_that_the_architecture_names_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 20
    assert [name for name in names if not any((root / name).exists() for root in (ROOT, ROOT / "src/lit_ppo"))] == []


def test_the_readmes_example_learns_with_the_defaults_and_a_plain_trainer():
    scope = example("README.md")
    assert scope["trainer"].callback_metrics["episode/return"] > 200  # a random policy gets 22
    assert scope["action"] in (0, 1) and 50 < scope["value"] < 110  # at most 1 / (1 - 0.99), give or take


def test_the_other_examples_run():
    assert example("docs/environments.md")["roller"].episodes.kept
    assert example("docs/networks.md")["trainer"].lightning_module.policy.actor.encoder.size == 256
    assert example("docs/self-imitation.md")["steps"]["obs"].shape == (32, 4)
    scope = example("docs/several-agents.md")
    assert list(scope["actions"]) == list(scope["values"]) == scope["env"].agents
    assert example("docs/extending.md")["trainer"].callback_metrics["loss/penalty"] > 0


def test_every_key_is_documented_with_its_default(capsys):
    def printed(options=""):
        with pytest.raises(SystemExit):
            fit(f"{options} --print_config")
        return yaml.safe_load(capsys.readouterr().out)

    switches = ("data.replay.", "model.ewma.", "model.lagrangian.")
    config, all_on = printed(), printed(" ".join(f"--{key[:-1]} {{}}" for key in switches))
    section = (ROOT / "docs/configuration.md").read_text().split("## Trainer options")[0]
    table = dict(re.findall(r"^\| `([\w.]+)` \| ?`?(.*?)`? \|", section, re.M))
    for key in key_types():
        if not key.startswith("trainer.") and key not in ("run_dir", "ckpt_path", "init_from"):
            default = all_on if key.startswith(switches) else config
            for name in key.split("."):
                default = default[name]
            assert parse_yaml(table[key], key) == default
