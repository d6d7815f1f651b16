"""The run's two loggers. Both take one row an epoch, and ignore Lightning's calls that have no `env_steps`.

What goes through `self.log` still reaches them, since `metrics.send_row` puts it in the row.
"""

import logging
import os
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, cast

from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities import rank_zero_only

from lit_ppo.runs.storage.checkpoints import read_checkpoint, with_shareable_settings, write_checkpoint
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.wandb_ledger import Rows, WandbLedger, project_of
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.sharing import shareable

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

# How long to wait for a server that does not answer. W&B's own limit for the end is hours.
START_SECONDS, FINISH_SECONDS, ARTIFACT_SECONDS = 30, 90, 1800


@dataclass
class WandbConfig:
    """Weights & Biases.

    Args:
        mode: How to log. `offline` needs no account, and `wandb sync` uploads the run later. WANDB_MODE overrides
            a config file.
        project: The W&B project. By default it is WANDB_PROJECT, or else lit_ppo.
        entity: The W&B user or team.
        group: A name for runs that belong together, such as the seeds of one setting.
        name: The run's name.
        tags: The run's tags.
        log_checkpoints: Log last.ckpt and best.ckpt as artifacts, each time that the run ends, pauses or is stopped.
    """

    mode: Literal["online", "offline", "disabled"] = "offline"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    log_checkpoints: bool = False


class WandbTracker(WandbLogger):
    """Logs to W&B. A row is held until `last.ckpt` has its epoch, since W&B cannot delete it after a kill."""

    takes_only_rows = True

    def __init__(
        self, settings: WandbConfig, folder: RunFolder, run_id: str, config: dict[str, Any], command: list[str]
    ) -> None:
        finish_seconds = ARTIFACT_SECONDS if settings.log_checkpoints else FINISH_SECONDS
        super().__init__(
            save_dir=folder.path.absolute(),  # W&B's service process may have another working directory
            id=run_id,
            mode=settings.mode,
            project=project_of(settings.project),
            entity=settings.entity,
            group=shareable(settings.group),
            name=shareable(settings.name),
            tags=shareable(settings.tags) or None,
            settings={
                "console": "off",  # it would record every redraw of the bar
                "silent": settings.mode != "online",
                "x_disable_meta": True,  # it would record the command line and the paths as they are
                "init_timeout": float(os.environ.get("WANDB_INIT_TIMEOUT", START_SECONDS)),
                "finish_timeout": float(os.environ.get("WANDB_FINISH_TIMEOUT", finish_seconds)),
                "finish_timeout_raises": True,
            },
        )
        self._wandb_init.pop("anonymous", None)  # Lightning always passes it, and W&B warns that it is obsolete
        self._settings = settings
        self._online = settings.mode == "online"
        self._folder = folder
        self._run_id = run_id
        self._config = shareable(config) | ({"command": shlex.join(shareable(command))} if command else {})
        self._how_to_send = f"To send the missing rows, resume the run or run: python -m lit_ppo sync {folder.path}"
        self.failure: str | None = None  # why W&B has stopped
        self._waiting: Rows = {}
        self._latest: dict[str, float] = {}
        self._sent = 0  # the last step that was sent
        self._next_step = 0  # as W&B counts
        self._saved_at = 0  # the time of last.ckpt

    def check(self) -> None:
        """Refuse a missing key or a bad name before the run's folder exists."""
        import wandb  # slow, and not needed when W&B is disabled

        try:
            wandb.Settings(project=self.name, run_id=self._id, run_tags=self._wandb_init["tags"])
            if self._online:
                wandb.setup(wandb.Settings(mode="online"))  # or `login` would do nothing under WANDB_MODE=offline
                if not wandb.login(verify=False):  # verifying needs the server, which may be down
                    raise wandb.errors.UsageError("no API key was given")
        except (wandb.Error, ValueError, TypeError) as error:
            hint = " Run `wandb login`, or train with wandb.mode offline." if self._online else ""
            raise BadInput(f"W&B cannot start ({one_line(error)}).{hint}") from error

    @property
    def experiment(self) -> "Run":
        """Return W&B's run, which the first call starts. On other ranks, or if W&B has failed, it does nothing."""
        if getattr(rank_zero_only, "rank", 0) == 0 and self._experiment is None and not self.failure:
            with self._tolerating_failure():
                entity = self._settings.entity or os.environ.get("WANDB_ENTITY", "")
                self._ledger = WandbLedger(self._folder, self._run_id, entity, str(self.name))
                known_id = self._ledger.entries.id
                self._ledger.plan(self._online)
                self._start_or_replace(is_new=self._ledger.entries.id != known_id)
        is_running = self._experiment is not None and not self.failure
        return cast("Run", self._experiment if is_running else DummyLogger().experiment)  # which has every method

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        """Do nothing, since the start of W&B's run logs the whole config rather than the module's part."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" not in metrics or self._experiment is None or self.failure:
            return
        with self._tolerating_failure():
            if (step := int(metrics["env_steps"])) <= self._sent:  # the run went back, and the ledger was lost
                self.experiment.finish()
                self._ledger.fork("has rows that metrics.csv no longer has")
                self._start(is_new=True)
            if (saved_at := self._checkpoint_time()) not in (0, self._saved_at):
                self._saved_at = saved_at
                self._send()
            self._waiting[step] = dict(metrics)
            self._latest.update(metrics)
            if self._config.get("trainer", {}).get("enable_checkpointing") is False:  # nothing to wait for
                self._send()
            if self._online:
                self.experiment.summary.update(dict(metrics))

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._experiment is None and not self.failure:
            return
        self._finish(status == "success")
        if self.failure and status == "success":  # restart W&B, and send the rows that it lost
            self.failure = self._experiment = None
            self._finish(True)

    def _start_or_replace(self, is_new: bool) -> None:
        """W&B refuses the id of a deleted run for ever. If the server is only down, the new id fails too."""
        import wandb

        try:
            self._start(is_new)
        except wandb.errors.CommError:
            if is_new or self._experiment is not None or not self._ledger.entries.step:
                raise
            self._ledger.fork("cannot be continued, and may have been deleted")
            self._start(is_new=True)

    def _start(self, is_new: bool) -> None:
        """Start W&B's run, and send it the rows that it lacks."""
        import wandb

        ledger = self._ledger
        resume = "allow" if self._online and not is_new else None
        options: dict[str, Any] = self._wandb_init | {"id": ledger.entries.id, "resume": resume}
        self._experiment = run = wandb.init(**options)
        ledger.entries.id = run.id  # a W&B sweep agent overrides the id
        if self._online:
            ledger.go_on_from(run.summary.get("_step", 0) if run.resumed else 0)
        ledger.begin()
        origin = ledger.entries.forked_from or self._folder.metadata().get("forked_from")
        super().log_hyperparams(self._config | ({"forked_from": origin} if origin else {}))
        run.define_metric("env_steps")
        run.define_metric("*", step_metric="env_steps", overwrite=True)
        self._sent = ledger.entries.delivered
        self._next_step = 0
        self._saved_at = self._checkpoint_time()
        self._waiting = {step: row for step, row in ledger.rows.items() if step > self._sent}
        self._latest = {name: value for row in ledger.rows.values() for name, value in row.items()}
        self._send()

    def _finish(self, succeeded: bool) -> None:
        import wandb

        with self._tolerating_failure():
            run = self.experiment
            if not self.failure:
                is_saved = succeeded or not self._waiting or self._checkpoint_time() not in (0, self._saved_at)
                # Offline, unsaved rows are written too, since the next start can still replace this part.
                if is_saved or not self._online:
                    self._send(is_saved)
                else:
                    log.warning(f"W&B lacks the rows since the last checkpoint. {self._how_to_send}")
                run.summary.update(self._latest)
                if self._settings.log_checkpoints and succeeded and self._latest:
                    self._log_artifacts()
                part = None if self._online else Path(run.settings.sync_file)
                run.finish(exit_code=int(not succeeded))
                if is_saved or self._online:
                    self._ledger.end(self._sent, part)
        if self.failure:
            with self._tolerating_failure(), suppress(SystemExit):  # W&B exits with the code of its service
                wandb.teardown(exit_code=1)  # now, or it fails at exit with a traceback

    def _send(self, is_saved: bool = True) -> None:
        import wandb

        if not self._waiting:
            return
        run = self.experiment
        rows, self._waiting = self._waiting, {}
        self._sent = max(rows)
        if is_saved:
            self._ledger.sending(rows[self._sent], self._online)
        # W&B drops rows below its current step, and a callback's own `log` call may have raised that step.
        lowest = 0 if run.step == self._next_step else run.step
        for index, (step, row) in enumerate(rows.items()):
            video = self._folder.videos / f"{step}.mp4"
            has_video = "eval/return" in row and video.is_file()
            media = {"eval/video": wandb.Video(str(video), format="mp4")} if has_video else {}
            # Use env steps as W&B's own step too, which would otherwise restart from 0 in each offline part.
            run.log(row | media, step=max(step, lowest + index), commit=True)
        self._next_step = run.step

    def _checkpoint_time(self) -> int:
        return self._folder.last.stat().st_mtime_ns if self._folder.last.exists() else 0

    def _log_artifacts(self) -> None:
        import wandb

        run = re.sub(r"[^\w.-]", "_", self.experiment.id, flags=re.ASCII)
        for path in filter(Path.exists, (self._folder.last, self._folder.best)):
            artifact = wandb.Artifact(f"{path.stem}-{run}", type="model")
            with TemporaryDirectory() as scratch:
                write_checkpoint(with_shareable_settings(read_checkpoint(path)), copy := Path(scratch, path.name))
                artifact.add_file(str(copy))  # which stages a copy of its own
            self.experiment.log_artifact(artifact)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """Go on without W&B if it fails. A scheduler's SIGTERM ends its process too, and the run must still save."""
        try:
            yield
        except Exception as error:  # W&B has no one class for a lost connection
            if not self.failure:
                self.failure = one_line(error)
                log.warning(f"W&B has stopped ({self.failure}). {self._how_to_send}")


class MetricsLogger(Logger):
    """Writes `metrics.csv`."""

    name = "metrics"
    version = ""
    takes_only_rows = True

    def __init__(self, folder: RunFolder, root: str | Path) -> None:
        self._folder = folder
        self._root = root

    @property
    def save_dir(self) -> str:
        """Lightning takes the first logger's for the folder of a profiler's files."""
        return str(self._root)

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        """Do nothing, since they are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" in metrics:
            self._folder.add_row(metrics)
