"""`overlays/tensorboard` and `overlays/mlflow`: loggers that show the rows of `metrics.csv`, each of them once."""

import logging
import os
import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from lit_ppo import RunLogger
from lit_ppo.toolkit import leaves, require, write_atomically

if TYPE_CHECKING:
    from mlflow import MlflowClient

Row = dict[str, float]

ROWS_SUFFIX = ".rows"  # of the event files that hold nothing else
NO_PARAMS = ("trainer", "checkpoint", "wandb", "run_dir")  # a plain resume may change these
RUN_TAG = "lit_ppo.id"
MOST_METRICS, MOST_PARAMS, LONGEST_NAME, LONGEST_PARAM = 1000, 100, 250, 6000  # MLflow's limits on one request


class TensorBoard(RunLogger):
    """Writes to `tensorboard/` in the run's folder. Each start writes all rows again, in place of the old file."""

    def __init__(self) -> None:
        super().__init__()
        require("tensorboard", "tensorboard")

    def open(self, run_id: str, config: dict[str, Any], rows: list[Row]) -> None:
        from torch.utils.tensorboard import FileWriter, SummaryWriter

        events = self.folder / "tensorboard"
        for path in events.glob(f"events.out.tfevents.*{ROWS_SUFFIX}"):
            path.unlink()
        self.experiment = SummaryWriter(events)  # for your own images and histograms, which a resume leaves alone
        self._writer = FileWriter(events, max_queue=1000, filename_suffix=ROWS_SUFFIX)
        self.write(rows)

    def write(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        for row, when in zip(rows, _times(rows), strict=True):
            values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
            self._writer.add_summary(Summary(value=values), int(row["env_steps"]), when)
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()
        self.experiment.close()


class MLflow(RunLogger):
    """Writes to `mlflow.db` in the run's folder.

    MLflow cannot delete a row or change a parameter. So where a resume does either, the MLflow run is moved to its
    deleted runs, and a new one gets all rows.

    Args:
        tracking_uri: A store to use instead, so that several runs can be compared.
        experiment_name: The experiment that the run belongs to.
    """

    def __init__(self, tracking_uri: str | None = None, experiment_name: str = "Default") -> None:
        super().__init__()
        require("mlflow", "mlflow", "sqlalchemy", "alembic")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # or a run in a local file would report its use
        self.tracking_uri = tracking_uri
        self.experiment_name = experiment_name

    def open(self, run_id: str, config: dict[str, Any], rows: list[Row]) -> None:
        from mlflow.entities import Param

        self.experiment = client = self._connect()
        found = client.get_experiment_by_name(self.experiment_name)
        experiment = found.experiment_id if found else client.create_experiment(self.experiment_name)
        settings = leaves({key: value for key, value in config.items() if key not in NO_PARAMS})
        params = {_allowed(key.replace("/", ".")): str(value)[:LONGEST_PARAM] for key, value in settings.items()}
        for run in client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{_allowed(run_id)}'"):
            # The seconds tell a row from one of the same step that a resume has replaced.
            history = client.get_metric_history(run.info.run_id, "time/seconds")
            logged = sorted((metric.step, metric.value) for metric in history)
            wanted = [(row["env_steps"], row.get("time/seconds")) for row in rows[: len(logged)]]
            if logged == wanted and run.data.params == params:
                self.run_id = run.info.run_id
                client.update_run(self.run_id, "RUNNING")
                return self.write(rows[len(logged) :])
            client.delete_run(run.info.run_id)
        name = "/".join(self.folder.resolve().parts[-2:])
        self.run_id = client.create_run(experiment, tags={RUN_TAG: _allowed(run_id)}, run_name=name).info.run_id
        pairs = [Param(key, value) for key, value in params.items()]
        for start in range(0, len(pairs), MOST_PARAMS):
            client.log_batch(self.run_id, params=pairs[start : start + MOST_PARAMS], synchronous=True)
        return self.write(rows)

    def write(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_allowed(name), row[name], int(1000 * when), int(row["env_steps"]))
            for row, when in zip(rows, _times(rows), strict=True)
            for name in sorted(row, key="time/seconds".__eq__)  # last, since it marks the row as written
        ]
        for start in range(0, len(metrics), MOST_METRICS):
            self.experiment.log_batch(self.run_id, metrics[start : start + MOST_METRICS], synchronous=True)

    def close(self, has_failed: bool) -> None:
        self.experiment.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")

    def _connect(self) -> "MlflowClient":
        from mlflow import MlflowClient

        logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
        database = self.folder / "mlflow.db"
        if not (self.tracking_uri or database.exists()):
            with TemporaryDirectory() as scratch:  # making the tables takes seconds, and a kill would leave only some
                MlflowClient(_uri(empty := Path(scratch, database.name))).search_experiments()
                write_atomically(database, empty.read_bytes())
        return MlflowClient(self.tracking_uri or _uri(database))


def _uri(database: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database.resolve())).render_as_string()


def _times(rows: list[Row]) -> list[float]:
    """Date the rows back from now, by their seconds of training."""
    seconds = [row.get("time/seconds", 0.0) for row in rows]
    return [time.time() - seconds[-1] + each for each in seconds]


def _allowed(name: str) -> str:
    """Replace what MLflow refuses in a name, which it may use as a path."""
    return re.sub(r"[^\w./ -]|(?<![^/])[./]|/$", "_", name)[:LONGEST_NAME]
