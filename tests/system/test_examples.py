"""Each example is copied to an empty folder, and run at its full size with the command in its own docstring."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from tests.helpers import ROOT, TINY, checkpoint, fit, rows, run, wandb_records


@pytest.fixture(autouse=True)
def copied(isolated):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)


def options(name):
    return re.search("python -m lit_ppo fit (.*)", Path(f"{name}.py").read_text())[1]


# Random actions get about 22 on CartPole, -1,200 on Pendulum, -200 on MountainCar, and 0 far from home.
@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("own_head", -400),
        ("own_memory", 150),  # without memory, the policy stays under 60
        ("own_body", 150),
        ("own_critic", 300),
        ("own_signal", -170),
        ("own_estimator", 300),
        ("own_schedule", 300),
        ("own_optimizer", 150),  # Muon computes in bfloat16, so its score differs from one processor to the next
        ("next_observation", 300),
        ("curriculum", 0.7),
        ("phasic", 300),
        ("grpo", 300),
    ],
)
def test_a_plugins_config_learns(name, least):
    fit(f"{options(name)} --run_dir run --wandb.mode disabled --evaluation.every_steps 1000000")
    assert rows("run")[-1]["eval/return"] > least


def test_own_env_learns():
    fit(f"{options('own_env')} --run_dir run --wandb.mode disabled --data.total_steps 30000")
    assert rows("run")[-1]["eval/return"] > -12  # standing still loses about 35


def test_own_simulator_learns():
    fit(f"{options('own_simulator')} --run_dir run --wandb.mode disabled --evaluation.every_steps 1000000")
    assert rows("run")[-1]["eval/return"] > 50  # standing still gets about 22, of at most 100


def test_tensor_env_learns():
    fit(f"{options('tensor_env')} --model.compile false --run_dir run --wandb.mode disabled --data.total_steps 30000")
    assert rows("run")[-1]["eval/return"] > 300


def test_roller():
    check = "import runpy, sys; runpy.run_path('roller.py'); assert 'pytorch_lightning' not in sys.modules"
    assert float(run([sys.executable, "-c", check]).split()[-1]) > 150


def test_a_sweep_agents_command_and_variables():
    """As `wandb agent` builds them. Only the mode differs, since there is no server."""
    sweep = yaml.safe_load(Path("sweep.yaml").read_text())
    trial = {key: own["values"][0] if "values" in own else own["min"] for key, own in sweep["parameters"].items()}
    args = {key: {"value": value} for key, value in (trial | {"data.total_steps": 1024}).items()}
    parts = create_sweep_command_args({"args": args}) | {"env": ["/usr/bin/env"], "interpreter": ["python"]}
    words = [word for own in create_sweep_command(sweep["command"]) for word in parts.get(own.strip("${}"), [own])]
    saved = Path("wandb/sweep-abc/config-trial7.yaml").absolute()
    save_config_file_from_dict(str(saved), args)
    variables = {"SWEEP_ID": "abc", "RUN_ID": "trial7", "SWEEP_PARAM_PATH": saved, "DIR": Path.cwd(), "MODE": "offline"}
    variables |= {"ENTITY": "team", "PROJECT": "swept"}
    os.environ.update({f"WANDB_{name}": str(value) for name, value in variables.items()})
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run(words)

    (folder,) = Path("runs/pendulum").iterdir()
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for key, value in trial.items():
        found = config
        for name in key.split("."):
            found = found[name]
        assert found == value
    records = list(wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb"))))
    started = next(record.run for record in records if record.HasField("run"))
    assert (started.run_id, started.sweep_id, started.entity, started.project) == ("trial7", "abc", "team", "swept")
    summary = {item.key or item.nested_key[0]: item.value_json for record in records for item in record.summary.update}
    assert json.loads(summary[sweep["metric"]["name"]]) == rows(folder)[-1]["eval/return"]


def test_make_seeds():
    shutil.copy(ROOT / "Makefile", ".")
    variables = [f"BIN={Path(sys.executable).parent}", "CONFIG=cartpole overlays/gru", "SEEDS=3,5", f"ARGS={TINY}"]
    output = run(["make", "--old-file=.venv/.installed", "seeds", "JOBS=2", *variables])
    assert "| CartPole-v1 | 2 | 320 |" in output and Path("runs/cartpole+gru-seeds/curves.png").exists()
    config = checkpoint("runs/cartpole+gru-seeds/5")["run"]["config"]
    assert (config["seed_everything"], config["model"]["network"]["memory"]) == (5, "gru")
