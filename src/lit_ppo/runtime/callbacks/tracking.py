"""The run's two loggers. Both take one row an epoch, and ignore Lightning's calls that have no `env_steps`.

What goes through `self.log` still reaches them, since `metrics.send_row` puts it in the row.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from lit_ppo.runtime.storage.files import write_atomically
from lit_ppo.runtime.storage.metrics_file import MetricsFile
from lit_ppo.runtime.storage.run_folder import RunFolder
from lit_ppo.support.errors import BadInput, one_line

log = logging.getLogger(__name__)


@dataclass
class WandbConfig:
    """Weights & Biases.

    Args:
        mode: `offline` needs no account, and `wandb sync` uploads the run later. WANDB_MODE overrides a config file.
        project: By default WANDB_PROJECT, or else lit_ppo.
        entity: The user or team.
        group: Runs that belong together, such as the seeds of one setting.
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
    """Logs to W&B. Every start of a run has the same id, so W&B shows one run."""

    takes_only_rows = True

    def __init__(self, settings: WandbConfig, folder: RunFolder, run_id: str, config: dict[str, Any]) -> None:
        super().__init__(
            save_dir=folder.path.absolute(),  # W&B's service process may have another working directory
            id=run_id,
            resume="allow" if settings.mode == "online" else None,
            mode=settings.mode,
            project=settings.project or os.environ.get("WANDB_PROJECT", "lit_ppo"),
            entity=settings.entity,
            group=settings.group,
            name=settings.name,
            tags=settings.tags or None,
            # Console capture would record every redraw of the bar.
            settings={"console": "off", "silent": settings.mode != "online"},
        )
        self._wandb_init.pop("anonymous", None)  # Lightning always passes it, and W&B warns that it is obsolete
        self._config, self._online = config, settings.mode == "online"
        self._folder, self._log_checkpoints = folder, settings.log_checkpoints
        self._has_failed = False
        self._latest: dict[str, float] = {}

    def check(self) -> None:
        """Refuse a missing key or a bad name before the run's folder exists."""
        import wandb  # slow, and not needed when W&B is disabled

        try:
            wandb.Settings(project=self.name, run_id=self._id, run_tags=self._wandb_init["tags"])
            if self._online and not wandb.login():
                raise wandb.errors.UsageError("no API key was given")
        except (wandb.Error, ValueError) as error:
            hint = " Run `wandb login`, or set wandb.mode to offline." if self._online else ""
            raise BadInput(f"W&B cannot start ({one_line(error)}).{hint}") from error

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        """Log the whole config rather than the module's part, and send the rows that W&B lacks."""
        super().log_hyperparams(self._config)
        self.experiment.define_metric("env_steps")
        self.experiment.define_metric("*", step_metric="env_steps", overwrite=True)
        # A kill loses the rows that W&B had buffered, and a fork starts with rows that it has never had.
        delivered = self._folder.wandb_delivered
        after = int(delivered.read_text()) if delivered.exists() else -1
        for row in MetricsFile(self._folder.metrics).rows():
            if (step := int(row["env_steps"])) > after:
                self.log_metrics({name: float(cell) for name, cell in row.items() if cell} | {"env_steps": step}, step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" in metrics and not self._has_failed:
            with self._tolerating_failure():
                # As W&B's own step too: that would start from 0 in each offline part, and the parts would collide.
                self.experiment.log(dict(metrics), step=step, commit=True)
                self._latest.update(metrics)

    def log_video_file(self, video: Path, step: int) -> None:
        """Add a video to the epoch's row, which is logged next."""
        import wandb

        if not self._has_failed and step > self._latest.get("env_steps", 0):  # W&B cannot add to a row that was sent
            with self._tolerating_failure():
                self.experiment.log({"eval/video": wandb.Video(str(video), format="mp4")}, step=step, commit=False)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._experiment is None:
            return
        with self._tolerating_failure():
            self.experiment.summary.update(self._latest)
            if self._log_checkpoints and status == "success" and self._latest:
                self._log_artifacts()
            self.experiment.finish(exit_code=int(status != "success"))
        if self._has_failed:
            import wandb

            with self._tolerating_failure():
                wandb.teardown()  # now, or it fails at exit with a traceback
        elif status == "success" and self._latest:
            write_atomically(self._folder.wandb_delivered, str(self._latest["env_steps"]).encode())

    def _log_artifacts(self) -> None:
        import wandb

        run = re.sub(r"[^\w.-]", "_", str(self._id), flags=re.ASCII)
        for path in filter(Path.exists, (self._folder.last, self._folder.best)):
            artifact = wandb.Artifact(f"{path.stem}-{run}", type="model")
            artifact.add_file(str(path))
            self.experiment.log_artifact(artifact)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """Go on without W&B if it fails. A scheduler's SIGTERM ends its process too, and the run must still save."""
        try:
            yield
        except Exception as error:  # W&B has no one class for a lost connection
            if not self._has_failed:
                log.warning(f"W&B has stopped ({one_line(error)}). The next start sends it what it missed.")
            self._has_failed = True


class MetricsLogger(Logger):
    """Writes `metrics.csv`."""

    name, version, takes_only_rows = "metrics", "", True

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since they are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "env_steps" in metrics:
            self._folder.add_row(metrics)
