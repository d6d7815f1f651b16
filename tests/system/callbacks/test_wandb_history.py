"""Whatever happens to a run, the real client leaves a mock server with the rows of `metrics.csv`, each once."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import wandb
from pytorch_lightning import Callback

from lit_ppo.runs.storage.run_folder import RunFolder
from tests.helpers import TINY, checkpoint, cli, fit, refusal, rows, run
from tests.mock_wandb import connected

# Ten epochs, and a checkpoint only at a pause or at the end.
OFFLINE = f"{TINY} --run_dir run --evaluation.episodes 0 --wandb.mode offline --trainer.max_epochs -1"
ONLINE = f"{OFFLINE} --wandb.mode online"
ACCIDENT = f"--trainer.callbacks '[{{class_path: {__name__}.Accident}}]'"


class Accident(Callback):
    """Saves after the fifth epoch. After the seventh, it does what ACCIDENT says to W&B's service and to itself."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 5:
            trainer.save_checkpoint("run/checkpoints/last.ckpt", weights_only=False)
        if trainer.current_epoch == 7 and (name := os.environ.get("ACCIDENT")):
            if name == "error":
                raise RuntimeError("The simulator crashed.")
            for process in [*psutil.Process().children(), psutil.Process()]:
                process.send_signal(getattr(signal, name))


class LogsAtEnvSteps(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.logger.experiment.log({"mine": 1}, step=trainer.datamodule.history.env_steps)


@pytest.fixture
def server():
    with connected() as own:
        yield own


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Give a function that copies in a run which was killed offline, with seven rows and a checkpoint of five."""
    root = tmp_path_factory.mktemp("killed")

    def copy():
        if not (root / "run").exists():
            run(f"{OFFLINE} {ACCIDENT}", -signal.SIGKILL, env=os.environ | {"ACCIDENT": "SIGKILL"}, cwd=root)
        shutil.copytree(root / "run", "run", symlinks=True)
        assert len(rows("run")) == 7

    return copy


def crash(options):
    """Stop with an error after seven epochs, five of which are saved."""
    os.environ["ACCIDENT"] = "error"
    fit(f"{options} {ACCIDENT}", 1)
    del os.environ["ACCIDENT"]


def parts(folder="run"):
    return sorted(Path(folder).glob("wandb/offline-run-*"))


def wandb_sync():
    run([sys.executable, "-m", "wandb", "sync", *map(str, parts())])


def run_id(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["id"]


def assert_one_whole_run(server, count=10):
    assert list(server.runs) == [("me", "lit_ppo", run_id())]
    assert server.runs["me", "lit_ppo", run_id()].history == rows("run", timing=True)
    assert len(rows("run")) == count


def assert_a_new_run_is_whole(server, step):
    (new,) = (own for key, own in server.runs.items() if key[2] != run_id())
    assert new.history == rows("run", timing=True) and new.config["forked_from"] == f"{run_id()} at step {step}"


def test_killed_resumed_and_synced(server, killed):
    killed()
    fit(f"{OFFLINE} {ACCIDENT} --trainer.max_epochs 8")
    fit(f"{OFFLINE} {ACCIDENT}")
    wandb_sync()
    assert_one_whole_run(server)
    assert len(parts()) == 2 and len(list(Path("run/wandb/replaced").iterdir())) == 1


def test_a_sigterm_to_the_whole_job_loses_and_doubles_nothing(server):
    output = run(f"{OFFLINE} {ACCIDENT}", 143, env=os.environ | {"ACCIDENT": "SIGTERM"})
    assert output.count("W&B has stopped") == 1 and "Traceback" not in output
    assert checkpoint("run")["data"]["history"]["epochs"] == 8
    wandb_sync()
    assert_one_whole_run(server, 8)
    fit(f"{OFFLINE} {ACCIDENT}")
    wandb_sync()
    assert_one_whole_run(server)


def test_killed_online_and_resumed_with_other_values(server):
    fit(f"{ONLINE} {ACCIDENT} --trainer.max_epochs 2")
    run(f"{ONLINE} {ACCIDENT}", -signal.SIGKILL, env=os.environ | {"ACCIDENT": "SIGKILL"})
    shutil.copytree("run", "copy", symlinks=True)
    fit("--ckpt_path run/checkpoints/last.ckpt --data.num_envs 3")
    assert_one_whole_run(server, 9)  # 160 steps are left, at 48 an epoch

    # Offline, there is no way to know which rows arrived before the kill.
    shutil.rmtree("run")
    Path("copy").rename("run")
    fit(f"{OFFLINE} {ACCIDENT}")
    wandb_sync()
    assert_a_new_run_is_whole(server, 160)


def test_online_the_saved_rows_are_sent_during_the_run_and_the_summary_is_ahead(server, capsys):
    crash(ONLINE)
    (sent,) = server.runs.values()
    assert sent.history == rows("run", timing=True)[:5] and sent.summary["env_steps"] == 7 * 32
    assert "python -m lit_ppo sync run" in capsys.readouterr().out
    fit(f"{ONLINE} {ACCIDENT}")
    assert_one_whole_run(server)


@pytest.mark.parametrize("options", [OFFLINE, ONLINE], ids=["offline", "online"])
def test_unsaved_rows_that_were_synced_after_an_error_are_replaced_by_a_new_run(server, options):
    crash(OFFLINE)
    wandb_sync()
    assert_one_whole_run(server, 7)
    fit(f"{options} {ACCIDENT}")
    cli("sync run")
    assert_a_new_run_is_whole(server, 160)


def test_the_command_sends_a_killed_run_once_and_a_resume_then_begins_a_new_one(server, killed):
    killed()
    os.environ["WANDB_MODE"] = "offline"
    cli("sync run run")
    assert_one_whole_run(server, 7)
    fit(f"{OFFLINE} {ACCIDENT}")
    cli("sync run")
    assert_a_new_run_is_whole(server, 160)


def test_the_command_completes_a_part_that_was_half_synced(server):
    fit(f"{OFFLINE} --data.total_steps 1280 --data.passes 1")
    os.truncate(next(parts()[0].glob("*.wandb")), 32768)  # as a kill leaves it
    wandb_sync()
    assert 0 < len(next(iter(server.runs.values())).history) < 40
    cli("sync run")
    assert_one_whole_run(server, 40)


@pytest.mark.parametrize("options", [OFFLINE, ONLINE], ids=["offline", "online"])
def test_going_back_to_an_older_checkpoint_is_a_new_run_that_names_the_old(server, options):
    fit(f"{options} --trainer.max_epochs 2")
    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/early.ckpt")
    fit(f"{options} --trainer.max_epochs 4")
    before = rows("run", timing=True)
    fit("--ckpt_path run/checkpoints/early.ckpt --trainer.max_epochs 5 --wandb.mode disabled")
    fit(options)
    if options == OFFLINE:
        wandb_sync()
    assert_a_new_run_is_whole(server, 160)
    assert server.runs["me", "lit_ppo", run_id()].history == before


def test_any_mix_of_modes_and_syncs_is_one_run(server):
    for epochs, mode in enumerate(["disabled", "offline", "online", "offline", "sync", "offline", "disabled"], 1):
        cli("sync run") if mode == "sync" else fit(f"{OFFLINE} --wandb.mode {mode} --trainer.max_epochs {epochs}")
    fit(OFFLINE)
    wandb_sync()
    assert_one_whole_run(server)


def test_another_project_or_entity_gets_the_whole_history(server):
    fit(f"{ONLINE} --trainer.max_epochs 2")
    fit(f"{OFFLINE} --trainer.max_epochs 3")
    fit(f"{OFFLINE} --trainer.max_epochs 4 --wandb.project other")
    wandb_sync()
    fit(f"{ONLINE} --wandb.project other --wandb.entity team")
    whole = rows("run", timing=True)
    assert {key: own.history for key, own in server.runs.items()} == {
        ("me", "lit_ppo", run_id()): whole[:2],
        ("me", "other", run_id()): whole[:4],
        ("team", "other", run_id()): whole,
    }


def test_the_command_uses_the_id_and_the_project_that_variables_gave_the_run(server):
    os.environ.update(WANDB_RUN_ID="mine", WANDB_PROJECT="named")
    fit(f"{OFFLINE} --trainer.max_epochs 1")
    del os.environ["WANDB_RUN_ID"], os.environ["WANDB_PROJECT"]
    wandb.teardown()
    cli("sync run")
    assert list(server.runs) == [("me", "named", "mine")]


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_folder_of_the_first_release_goes_on_in_its_run(server, is_synced):
    fit(f"{OFFLINE} --trainer.max_epochs 3")
    Path("run/wandb/ledger.json").unlink()
    Path("run/wandb/delivered_step").write_text("96")
    if is_synced:
        wandb_sync()
    else:
        shutil.copytree(parts()[0], f"{parts()[0]}-overlapping")
    fit(OFFLINE)
    wandb_sync()
    assert_one_whole_run(server)


def test_the_ledger_or_the_whole_folder_may_be_damaged(server):
    ledger = Path("run/wandb/ledger.json")
    damages = [
        lambda: shutil.rmtree(ledger.parent),
        lambda: os.truncate(ledger, 30),
        lambda: ledger.write_text("[]"),
        lambda: ledger.write_text(json.dumps(json.loads(ledger.read_text()) | {"delivered": "many"})),
    ]
    for epochs, damage in enumerate(damages, 1):
        fit(f"{OFFLINE} --trainer.max_epochs {epochs}")
        damage()
    fit(OFFLINE)
    wandb_sync()
    assert_one_whole_run(server)


def test_a_part_that_was_deleted_is_made_up_for(server):
    fit(f"{OFFLINE} --trainer.max_epochs 1")
    shutil.rmtree(parts()[0])
    fit(f"{OFFLINE} --trainer.max_epochs 2")
    wandb_sync()
    assert_a_new_run_is_whole(server, 32)


def test_a_callback_that_logs_at_env_steps_costs_no_row(server):
    fit(f"{ONLINE} --trainer.callbacks '[{{class_path: {__name__}.LogsAtEnvSteps}}]'")
    (sent,) = server.runs.values()
    ours = [{name: row[name] for name in row.keys() - {"mine"}} for row in sent.history if "time/seconds" in row]
    assert ours == rows("run", timing=True)


def test_an_error_offline_then_a_resume_is_one_run(server):
    crash(OFFLINE)
    fit(f"{OFFLINE} {ACCIDENT}")
    wandb_sync()
    assert_one_whole_run(server)


def test_the_command_sends_odd_cells_and_goes_on_past_runs_that_it_refuses(server, capsys):
    fit(f"{OFFLINE} --wandb.mode disabled --trainer.max_epochs 1")
    assert "is not a run's folder" in refusal(capsys, "nowhere", "sync")
    shutil.copytree("run", "busy")
    Path("run/metrics.csv").write_text('env_steps,"a,\n*",b\n32,nan,\n64,-inf,1\n96,0.')
    with RunFolder(Path("busy")).locked():
        cli("sync busy run", 2)
    assert "busy is in use" in capsys.readouterr().err
    (sent,) = server.runs.values()
    expected = [{"env_steps": 32, "a,\n*": float("nan")}, {"env_steps": 64, "a,\n*": -float("inf"), "b": 1}]
    assert json.dumps(sent.history, sort_keys=True) == json.dumps(expected, sort_keys=True)
