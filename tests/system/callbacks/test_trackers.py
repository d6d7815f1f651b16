"""TensorBoard and MLflow, read back with their own clients."""

import os
import signal
import sys
from pathlib import Path

import pytest
from pytorch_lightning import Callback

from lit_ppo import RunLogger
from tests.forks import Process
from tests.helpers import TINY, fit, refusal, rows

BOTH = "--config overlays/tensorboard --config overlays/mlflow"
FOLDER = Path("lr=1%2F2 ?#")  # a sweep's folders are named so


class Kill(Callback):
    """Kills the process some rows after its last checkpoint."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 6 and "KILL" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)


class Broken(RunLogger):
    def open(self, run_id, config, rows):
        Path("opened").write_text(f"{[row['env_steps'] for row in rows]}")

    def write(self, rows):
        raise OSError("no server")


def expected(folder):
    written = rows(folder, timing=True)
    names = {name for row in written for name in row}
    return {name: [(row["env_steps"], row[name]) for row in written if name in row] for name in names}


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {name: [(event.step, event.value) for event in events.Scalars(name)] for name in events.Tags()["scalars"]}


def in_mlflow(folder):
    from mlflow import MlflowClient

    copy = Path(f"{len(list(Path().glob('*.db')))}.db").absolute()
    copy.write_bytes((folder / "mlflow.db").read_bytes())
    client = MlflowClient(f"sqlite:///{copy}")
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return run, {name: sorted((point.step, point.value) for point in points) for name, points in histories.items()}


def assert_each_row_is_shown_once(folder):
    wanted, (run, curves) = expected(folder), in_mlflow(folder)
    assert curves == wanted
    rounded = {
        name: [(step, pytest.approx(value, rel=1e-6)) for step, value in curve] for name, curve in wanted.items()
    }
    assert in_tensorboard(folder) == rounded
    return run


def test_one_curve_after_a_pause_a_kill_and_a_rewind(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    kill = f"--trainer.callbacks {__name__}.Kill --evaluation.every_steps 1000"
    command = f"{TINY} {kill} --run_dir '{FOLDER}'"
    fit(f"{command} --trainer.max_epochs 3")  # the trackers are given these rows later
    Path("early.ckpt").write_bytes((FOLDER / "checkpoints/last.ckpt").read_bytes())

    assert Process(f"fit {command} {BOTH}", {"KILL": "1"}).result()[0] == -signal.SIGKILL
    assert len(rows(FOLDER)) == 6 == len(in_mlflow(FOLDER)[1]["env_steps"])
    fit(f"{command} {BOTH}")
    run = assert_each_row_is_shown_once(FOLDER)
    assert len(rows(FOLDER)) == 10 and run.info.status == "FINISHED" and run.data.params["data.env"] == "CartPole-v1"

    fit(f"--ckpt_path early.ckpt --run_dir '{FOLDER}' {BOTH} --trainer.max_epochs 4")
    paused = assert_each_row_is_shown_once(FOLDER)
    fit(f"--ckpt_path '{FOLDER}/checkpoints/last.ckpt' {BOTH} --trainer.max_epochs 5")
    assert assert_each_row_is_shown_once(FOLDER).info.run_id == paused.info.run_id
    assert len(rows(FOLDER)) == 5 and sorted(path.name for path in Path().iterdir() if path.is_dir()) == [FOLDER.name]


def test_a_finished_run_can_be_given_to_a_tracker():
    fit(f"{TINY} --run_dir run")
    fit("--ckpt_path run/checkpoints/last.ckpt --config overlays/tensorboard --config overlays/tensorboard")
    assert in_tensorboard(Path("run"))["env_steps"] == [(steps, steps) for steps in range(32, 321, 32)]


def test_a_logger_of_ones_own_gets_the_earlier_rows_and_cannot_stop_the_run(capsys):
    command = f"{TINY} --run_dir run --trainer.logger+ {__name__}.Broken"
    fit(f"{command} --trainer.max_epochs 2")
    fit(command)
    assert len(rows("run")) == 10 and Path("opened").read_text() == "[32.0, 64.0]"
    assert capsys.readouterr().out.count("Broken has stopped (OSError: no server)") == 2


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_a_missing_extra_is_named(name, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, name, None)
    assert f'pip install ".[{name}]"' in refusal(capsys, f"{TINY} --config overlays/{name}")
