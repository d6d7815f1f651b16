import json
import os
import signal
from pathlib import Path

import yaml

from tests.helpers import TINY, assert_same_run, fit, refusal, rows, run, wandb_records

OFFLINE = f"{TINY} --wandb.mode offline --evaluation.every_steps 100"


def records(folder, kind):
    files = sorted(Path(folder, "wandb").glob("offline-run-*/*.wandb"))
    return [getattr(record, kind) for file in files for record in wandb_records(file) if record.HasField(kind)]


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(folder):
    logged = [values(record.item) for record in records(folder, "history")]
    assert all(row["_step"] == row["env_steps"] for row in logged)
    return [{name: value for name, value in row.items() if not name.startswith("_")} for row in logged]


def test_the_offline_record_holds_the_csvs_numbers_the_config_and_a_summary():
    fit(f"{OFFLINE} --run_dir run --wandb.project toys --wandb.group g --wandb.name 7 --wandb.tags a,b")
    assert history("run") == rows("run", timing=True) and len(rows("run")) == 10

    (started,) = records("run", "run")
    assert (started.project, started.run_group, started.display_name, started.tags) == ("toys", "g", "7", ["a", "b"])
    config = values(item for record in records("run", "config") for item in record.update)
    assert yaml.safe_load(Path("run/config.yaml").read_text()).items() <= config.items()
    summary = values(item for record in records("run", "summary") for item in record.update)
    assert rows("run")[-1].items() <= summary.items()
    assert [record.step_metric for record in records("run", "metric") if record.glob_name == "*"][-1] == "env_steps"
    assert [record.exit_code for record in records("run", "exit")] == [0]


def test_saved_at_epoch_10_killed_at_13_and_resumed_is_one_run_with_each_epoch_once():
    options = f"{OFFLINE} --data.env tests.toy_envs.Signalling --data.total_steps 512 --evaluation.every_steps 1000"
    options += " --data.wrappers+ '{class_path: gymnasium.wrappers.TimeLimit, init_args: {max_episode_steps: 10}}'"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir run --trainer.max_epochs 10")
    # The step count includes the replayed ones, which the time limit keeps to ten.
    run(f"{options} --run_dir run", -signal.SIGKILL, env=os.environ | {"SIGNAL": "SIGKILL 60 0"})
    assert len(rows("run")) == 13
    fit(f"{options} --run_dir run")
    assert_same_run("whole", "run")
    assert len({record.run_id for record in records("run", "run")}) == 1
    assert history("run") == rows("run", timing=True)


def test_a_fork_is_another_wandb_run_with_the_whole_curve():
    fit(f"{OFFLINE} --run_dir run --trainer.max_epochs 2")
    fit("--ckpt_path run/checkpoints/last.ckpt --run_dir fork --trainer.max_epochs 3")
    assert records("run", "run")[0].run_id != records("fork", "run")[0].run_id
    assert history("fork") == rows("fork", timing=True) and len(rows("fork")) == 3
    config = values(item for record in records("fork", "config") for item in record.update)
    assert config["forked_from"] == f"{records('run', 'run')[0].run_id} at step 64"


def test_without_checkpoints_a_run_that_starts_again_is_another_wandb_run():
    for _ in range(2):
        fit(f"{OFFLINE} --run_dir run --trainer.max_epochs 2 --trainer.enable_checkpointing false")
    assert len({record.run_id for record in records("run", "run")}) == 2 and len(history("run")) == 4


def test_online_without_a_key_is_refused():
    assert "wandb login" in run(f"{TINY} --wandb.mode online", 2, input="")
    assert not Path("runs").exists()


def test_a_project_name_that_wandb_rejects_is_refused(capsys):
    assert "a/b" in refusal(capsys, f"{OFFLINE} --wandb.project a/b")
