"""`sync`: uploading the rows of a run that W&B lacks."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from lit_ppo.runs.callbacks.tracking import WandbConfig, WandbTracker
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.wandb_ledger import read_entries
from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.errors import BadInput, TrainingError, section


def sync(options: Namespace) -> int:
    code = 0
    for path in options.runs:
        try:
            _sync_run(path)
        except (BadInput, TrainingError) as error:  # the other runs are still sent
            print(f"Error: {error}", file=sys.stderr)
            code = 2 if isinstance(error, BadInput) else code or 1
    return code


def _sync_run(path: Path) -> None:
    folder = RunFolder(path)
    if not (run_id := folder.identity().get("id")):
        raise BadInput(f"{path} is not a run's folder, which holds run.json and metrics.csv.")
    with folder.locked():
        # Without rows, the W&B run would be replaced by an empty one.
        if not (rows := folder.rows()):
            raise BadInput(f"{folder.metrics} has no rows to send.")
        config = read_config(folder.config)
        settings = replace(section("wandb", WandbConfig, config.get("wandb") or {}), mode="online")
        if entries := read_entries(folder):  # WANDB_PROJECT and WANDB_ENTITY may have been set only for training
            project = settings.project or entries.projects[-1]
            settings = replace(settings, project=project, entity=settings.entity or entries.entity or None)
        tracker = WandbTracker(settings, folder, run_id, config, command=[])
        tracker.check()
        url = tracker.experiment.url
        tracker.finalize("success")
    if tracker.failure:
        raise TrainingError(f"{path} was not sent whole.")
    print(f"{path}: W&B has its {len(rows):,} rows, at {url}")
