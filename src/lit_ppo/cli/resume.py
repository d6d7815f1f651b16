"""Where a run starts (afresh, or by resuming or forking another), and preparing its folder."""

import logging
import os
import re
import secrets
from pathlib import Path
from typing import Any

from lit_ppo.cli.classes import RunClasses
from lit_ppo.module import PPO
from lit_ppo.runs.building import check_fits
from lit_ppo.runs.storage.checkpoints import check_resumable, config_of, read_checkpoint, shapes_of
from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.runs.storage.migrations.changed_defaults import old_defaults_of
from lit_ppo.runs.storage.migrations.old_configs import migrate_config
from lit_ppo.runs.storage.provenance import Provenance
from lit_ppo.runs.storage.run_folder import BASE_CLASSES, RunFolder, new_name
from lit_ppo.runs.storage.yaml_files import read_config, to_yaml
from lit_ppo.support.errors import BadInput, reading
from lit_ppo.support.sharing import shareable_setting

log = logging.getLogger(__name__)

# What may differ when a command is run again on its folder: how long to train, devices, compiling and logging.
FREE_KEYS = re.compile(
    r"data\.(total_steps|start_method|num_workers)|model\.compile|(wandb|checkpoint|evaluation)\..*"
    r"|trainer\.(max_epochs|max_time|accelerator|devices|num_nodes|strategy)"
    r"|trainer\.(logger|log_every_n_steps|enable_progress_bar|enable_model_summary|profiler)"
)
# What cannot change even with --ckpt_path, because saved weights, statistics or streams depend on it.
FIXED_KEYS = re.compile(
    r"seed_everything|init_from|init_parts"
    r"|model\.(network\..*|normalize_.*|optimizer|proximal|ewma|lagrangian(\.multiplier_init)?)"
    r"|data\.(normalize_rewards|whole_episodes)"
    r"|data\.(actor_keys|critic_keys|multi_agent\.(method|teams|agent_ids))"
)

Changes = dict[str, tuple[Any, Any]]  # key: (saved, asked for)


class Saved:
    """A checkpoint that training can resume from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mtime = _mtime(path)
        checkpoint = read_checkpoint(path)
        check_resumable(checkpoint, str(path))
        with reading(path):
            self.policy = checkpoint["policy"]
            self.env_steps = int(checkpoint["data"]["history"]["env_steps"])
            self.epochs = int(checkpoint["data"]["history"]["epochs"])
            self.shapes = shapes_of(checkpoint["state_dict"])
            self.buffers = set(checkpoint["buffers"])
            self.run = checkpoint.get("run", {})
            self.provenance = Provenance.read(self.run)
            self.class_names = {key: checkpoint.get(key) for key in BASE_CLASSES}
            self.run_id: str = self.run.get("id", "")
            self.config = config_of(checkpoint)
            self.old_defaults = old_defaults_of(checkpoint)

    def check_fits(self, model: PPO) -> None:
        with reading(self.path):
            check_fits(model.policy, self.policy)
        differing = {name for name, _ in shapes_of(model.state_dict()).items() ^ self.shapes.items()}
        may_grow = self.buffers | (self.shapes.keys() & dict(model.named_buffers()))
        owners = dict(model.named_modules())
        if changed := sorted(
            name for name in differing if name not in may_grow or name.rpartition(".")[0] not in owners
        ):
            raise BadInput(f"{changed[0]} cannot be added, dropped or resized on a resume. --init_from allows that.")

    def run_folder(self) -> RunFolder | None:
        """Return the run's folder if the checkpoint lies in it. Folders get moved, so the saved path is not used."""
        path = self.path if len(self.path.parts) > 2 and ".." not in self.path.parts else self.path.resolve()
        folder = RunFolder(path.parent.parent)
        is_inside = path.parent == folder.last.parent and folder.identity().get("id") == self.run_id
        return folder if is_inside else None


class FolderPlan:
    """Where a run starts and where it is written. Nothing changes on the disk until `prepare`.

    Attributes:
        start: The checkpoint to train from, or None for a new run.
        earlier_config: What this command's config is compared with.
        is_rerun: The folder decides where to start, rather than --ckpt_path.
    """

    def __init__(self, run_dir: str | None, given: Saved | None, name: str, classes: RunClasses) -> None:
        resumed = given.run_folder() if given and not run_dir else None
        default = Path("runs", re.sub(r"[^\w.-]+", "_", name)[:100], new_name())
        folder = resumed or RunFolder(Path(run_dir).expanduser() if run_dir else default)
        self.folder = folder
        folder.check_layout()
        self._mtimes = {path: _mtime(path) for path in (folder.config, folder.last)}
        self._mtimes |= {given.path: given.mtime} if given else {}
        found = next(filter(Path.exists, folder.replaceable), None)  # first, since a new run writes its id first
        self.identity = folder.identity()
        origin = {"forked_from": f"{given.run_id} at step {given.env_steps}"} if given else {}

        self.start = given
        self.earlier_config = given.config if given else None
        self.is_rerun = bool(self.identity) and not (given and given.run_id == self.identity["id"])
        if not self.identity:
            if found:
                raise BadInput(f"{found} is not part of a lit_ppo run, and would be overwritten. Give a new --run_dir.")
            self.identity = {"id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4), **origin}
        elif self.is_rerun:
            if given and not origin.items() <= self.identity.items():
                raise BadInput(f"{folder.path} holds a run that did not start from {given.path}. Give a new --run_dir.")
            if folder.last.exists():
                try:
                    self.start = Saved(folder.last)
                except BadInput as error:
                    raise BadInput(f"{error}\nGive another --ckpt_path, or move it away to start again.") from error
                self.earlier_config = self.start.config
                if self.start.run_id != self.identity["id"]:
                    raise BadInput(
                        f"{folder.last} is of another run than {folder.identity_file}. Move one of them away."
                    )
            elif "forked_from" in self.identity and not given:
                raise BadInput(f"{folder.path} is a fork that has not saved yet. Give its --ckpt_path again.")
            elif folder.config.exists():
                self.earlier_config = migrate_config(read_config(folder.config))
        if self.start:
            classes.check_trained(self.start.path, self.start.class_names)
        self.identity |= classes.names
        self.provenance = self.start.provenance if self.start else Provenance()

    def check(self, changes: Changes) -> None:
        if self.is_rerun:
            if refused := _format_changes({key: pair for key, pair in changes.items() if not FREE_KEYS.fullmatch(key)}):
                raise BadInput(
                    f"{self.folder.path} holds a run with a different config:{refused}\n"
                    "Give a new --run_dir, or change that run by resuming it with --ckpt_path."
                )
        elif refused := _format_changes({key: pair for key, pair in changes.items() if FIXED_KEYS.fullmatch(key)}):
            raise BadInput(f"These cannot change on a resume:{refused}")

    def prepare(self, config: dict[str, Any], changes: Changes, total_steps: int) -> None:
        """Make the folder agree with where training starts. It is safe to interrupt. The caller holds the lock."""
        folder = self.folder
        start = self.start
        if changed := [path for path, mtime in self._mtimes.items() if _mtime(path) != mtime]:
            raise BadInput(f"Another process changed {changed[0]} while this one was starting. Run the command again.")
        is_fork = start is not None and start.run_id != self.identity["id"]
        source = start.run_folder() if start and is_fork else folder
        rows = source.metrics_file.rows(start.env_steps, ended_at=start.env_steps) if start and source else []
        best = Saved(source.best) if is_fork and source and source.best.exists() else None

        if folder.last.exists() and start and not folder.last.samefile(start.path):
            self._rewind(start)
        elif not folder.last.exists() and (folder.best.exists() or folder.metrics_file.rows()):
            log.warning(f"{folder.last} is missing, so the run goes back to step {start.env_steps if start else 0:,}.")
            self._rewind(start)
        else:
            edited = [folder.metrics] if folder.metrics_file.was_saved_again() else []
            folder.keep([*edited, folder.config] if self._config_was_edited(config) else edited)
        self.identity = {key: value for key, value in self.identity.items() if key not in ("failed", "ended_at")}
        self.write_identity(total_steps=total_steps)  # for `report`, if the config lacks the key
        if start:
            log.info(f"{'Forking' if is_fork else 'Resuming'} from {start.path} at step {start.env_steps:,}.")
            if source and (end := int(rows[-1]["env_steps"]) if rows else 0) < start.env_steps:
                log.warning(f"{source.metrics} lacks its rows after step {end:,}. They cannot be recovered.")
            if best and best.env_steps <= start.env_steps:
                _copy(best.path, folder.best)
        if changes:
            log.info(f"Changed settings:{_format_changes(changes)}")
        folder.metrics_file.write(rows)
        folder.write(folder.config, to_yaml(config).encode())

    def write_identity(self, **entries: int | str) -> None:
        self.identity |= vars(self.provenance) | entries
        self.folder.write_identity(self.identity)

    def _config_was_edited(self, config: dict[str, Any]) -> bool:
        """Return whether someone else has saved config.yaml since the run did."""
        path = self.folder.config
        try:
            found = read_config(path)
            is_as_dumped = to_yaml(found).encode() == path.read_bytes()
            return not is_as_dumped or repr(migrate_config(found)) not in (repr(config), repr(self.earlier_config))
        except BadInput:
            return path.exists()

    def _rewind(self, start: Saved | None) -> None:
        """Keep a copy of what came after `start`, or of the whole run, which training is about to replace."""
        self.folder.keep(self.folder.replaceable)
        if start and start.run_id == self.identity["id"]:
            _copy(start.path, self.folder.last)


def _mtime(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _copy(source: Path, target: Path) -> None:
    write_atomically(target, source.read_bytes())


def _format_changes(changes: Changes) -> str:
    shown = {key: [shareable_setting(key, value, is_message=True) for value in pair] for key, pair in changes.items()}
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in shown.items())
