"""Each example is copied to an empty folder, and run with the commands in its own docstring."""

import ast
import json
import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from tests.helpers import ROOT, TINY, checkpoint, cli, fit, refusal, rows, run, wandb_records


@pytest.fixture(autouse=True)
def copied(isolated):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)


def commands(name):
    lines = ast.get_docstring(ast.parse(Path(name).read_text())).splitlines()
    return [line.removeprefix("python ").removeprefix("-m lit_ppo ") for line in lines if line.startswith("python ")]


def script(arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(arguments))
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(sys.argv[0], run_name="__main__")


def test_they_are_short():
    assert all(len(path.read_text().splitlines()) <= 60 for path in Path().glob("*.py"))


def test_own_env(capsys):
    doctor, train = commands("own_env.py")
    cli(f"{doctor} --steps 200")
    assert "Ready to train" in capsys.readouterr().out
    cli(f"{train} --run_dir run --wandb.mode disabled --data.total_steps 12000")
    assert rows("run")[-1]["eval/return"] > -12  # standing still loses about 35


def test_own_encoder():
    cli(f"{commands('own_encoder.py')[0]} {TINY} --run_dir run")
    assert checkpoint("run")["state_dict"]["policy.actor.encoder.module.mix.weight"].shape == (16, 3)
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 1")


def test_extra_loss():
    cli(f"{commands('extra_loss.py')[0]} {TINY} --run_dir run")
    assert all(row["loss/smooth"] > 0 for row in rows("run"))


def test_own_objective(monkeypatch, capsys):
    (train,), kl = commands("own_objective.py"), {}
    for coef in (0, 1000):
        script(f"{train} {TINY} --model.kl_coef {coef} --run_dir {coef} --trainer.max_epochs 5", monkeypatch)
        kl[coef] = sum(row["ppo/approx_kl"] for row in rows(str(coef)))
    assert kl[1000] < kl[0] / 2
    resume = "--ckpt_path 1000/checkpoints/last.ckpt --trainer.max_epochs -1"
    assert f"python own_objective.py fit {resume}" in capsys.readouterr().out
    for as_plain_ppo in (resume, "--config 0/config.yaml --run_dir again"):
        assert "trained by the class PenalizedPPO" in refusal(capsys, as_plain_ppo)
    script(f"own_objective.py fit {resume}", monkeypatch)
    assert len(rows("1000")) == 10 and checkpoint("1000")["hyper_parameters"]["kl_coef"] == 1000
    fit(f"{TINY} --init_from 1000/checkpoints/last.ckpt --trainer.max_epochs 1")
    cli("report 0 runs")
    assert "model_class=PenalizedPPO" in capsys.readouterr().out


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
