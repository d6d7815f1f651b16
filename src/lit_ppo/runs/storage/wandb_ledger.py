"""`wandb/ledger.json`: which W&B run a folder writes to, and how much of `metrics.csv` that run has.

W&B can only append to a run. So a W&B run always holds the first rows of `metrics.csv`, and each start goes on after
them. If it holds other rows, or an offline start cannot tell how many it holds, a new W&B run gets the whole file.
A start is one process's `wandb.init`, and a part is the `offline-run-*` folder that an offline start writes.
"""

import json
import logging
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lit_ppo.runs.storage.checkpoints import read_checkpoint
from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.runs.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

Rows = dict[int, dict[str, float]]  # by env steps
LEDGER = "wandb/ledger.json"
UNKNOWN = -1


@dataclass
class Entries:
    """What the file holds.

    Attributes:
        forked_from: The W&B run that this one replaces, and the step at which it did.
        projects: Every project that the run has written to. The last is the present one.
        parts: The size of each offline part that ended cleanly, by its file. Only these are left for `wandb sync`.
        delivered: The step up to which the server and those parts have the rows, or UNKNOWN.
        step: The newest row that W&B may have.
        seconds: That row's `time/seconds`, which tells it from the same epoch trained again.
    """

    id: str = ""
    forked_from: str = ""
    entity: str = ""
    projects: list[str] = field(default_factory=list)
    parts: dict[str, int] = field(default_factory=dict)
    delivered: int = 0
    step: int = 0
    seconds: str = ""


class WandbLedger:
    """Keeps the entries on the disk, in an order that is safe to interrupt. The caller holds the folder's lock."""

    def __init__(self, folder: RunFolder, run_id: str, entity: str, project: str) -> None:
        self._folder, self._run_id = folder, run_id
        self._root = folder.path / "wandb"
        self._entity, self._project = entity, project
        self._earlier_parts = set(map(_name, self._root.glob("offline-run-*/*.wandb")))
        self._news = ""  # said once the new run has begun
        self.rows = _numbered_rows(folder)
        self.entries = read_entries(folder) or self._guess()

    def plan(self, online: bool) -> None:
        """Decide which W&B run this start writes to, and after which row."""
        entries, rows = self.entries, self.rows
        is_damaged = any(_size(self._root / name) < entries.parts[name] for name in self._of_this_run(entries.parts))
        # If a part's process was killed, `wandb sync` uploads only as much of the part as it can read.
        if is_damaged or any(
            _was_synced(self._root / name) for name in self._of_this_run(self._earlier_parts - entries.parts.keys())
        ):
            entries.delivered = UNKNOWN
        if (self._entity, [self._project]) != (entries.entity, entries.projects[-1:]):
            self.go_on_from(UNKNOWN if self._project in entries.projects else 0)
            entries.entity, entries.projects = self._entity, [*entries.projects, self._project]
        if entries.step and not (entries.step in rows and entries.seconds in ("", _seconds(rows[entries.step]))):
            self.fork("has rows that metrics.csv no longer has")
        elif entries.delivered == UNKNOWN and not online:
            self.go_on_from(UNKNOWN)
            self.fork("may lack some rows, and offline there is no way to ask which")

    def fork(self, reason: str) -> None:
        old = self.entries
        new = f"{self._run_id}-{secrets.token_hex(3)}"
        origin = f"{old.id} at step {max(self.rows, default=0)}"
        self.entries = Entries(
            id=new, forked_from=origin, entity=self._entity, projects=[self._project], parts=old.parts
        )
        self._news = f"The W&B run {old.id} {reason}. A new one, {new}, gets the whole history."

    def go_on_from(self, step: int) -> None:
        """Give up this W&B run's offline parts, since the rows after `step` are sent again."""
        for name in self._of_this_run(self.entries.parts):
            del self.entries.parts[name]
        self.entries.delivered = step

    def begin(self) -> None:
        """Save the plan, and move the parts that `wandb sync` must not upload out of its way."""
        if self._news:
            log.warning(self._news)
        self._news = ""
        self._save()
        for part in {(self._root / name).parent for name in self._earlier_parts - self.entries.parts.keys()}:
            # A later part can get the same name, since the name has its start time only to the second.
            os.renames(part, self._root / "replaced" / f"{part.name}-{secrets.token_hex(2)}")
        self._earlier_parts.clear()

    def sending(self, row: dict[str, float], online: bool) -> None:
        """Note, before it happens, that W&B is given the rows up to this one."""
        self.entries.step, self.entries.seconds = int(row["env_steps"]), _seconds(row)
        if online:  # after a kill, only the server knows which of them arrived
            self.entries.delivered = UNKNOWN
        self._save()

    def end(self, step: int, part: Path | None) -> None:
        """Note that a start has ended cleanly at `step`, and the file that it wrote if it was offline."""
        if part:
            self.entries.parts[_name(part)] = _size(part) or 1  # so that one which is already gone counts as damaged
        self.entries.delivered = step
        self._save()

    def _of_this_run(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name.endswith(f"/run-{self.entries.id}.wandb")]

    def _save(self) -> None:
        write_atomically(self._folder.path / LEDGER, json.dumps(asdict(self.entries), indent=2).encode())

    def _guess(self) -> Entries:
        """Make the entries of a new run, of one that has lost the file, or of one from the first release."""
        files = sorted(self._root.glob("*run-*/run-*.wandb"), key=lambda file: file.parent.name.partition("run-")[2])
        uploaded = [file for file in files if file.parent.name.startswith("run-") or _was_synced(file)]
        run_id = files[-1].stem.removeprefix("run-") if files else self._run_id
        entries = Entries(run_id, entity=self._entity, projects=[self._project], delivered=UNKNOWN if uploaded else 0)
        with suppress(OSError, ValueError):
            entries.step = int(self._folder.wandb_delivered.read_text())  # where that release last ended cleanly
        if uploaded and uploaded == files and entries.step == max(self.rows, default=UNKNOWN):
            saved = read_checkpoint(self._folder.last)["run"]["config"]["wandb"]
            entries.entity, entries.projects = saved["entity"] or self._entity, [project_of(saved["project"])]
            entries.parts, entries.delivered = {_name(file): _size(file) for file in files}, entries.step
        return entries


def project_of(setting: str | None) -> str:
    return setting or os.environ.get("WANDB_PROJECT", "lit_ppo")


def read_entries(folder: RunFolder) -> Entries | None:
    """Return None if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        entries = Entries(**(saved := json.loads((folder.path / LEDGER).read_bytes())))
        is_whole = all(type(saved.get(key)) is type(default) for key, default in asdict(Entries()).items())
        if is_whole and entries.id and entries.projects and all(type(size) is int for size in entries.parts.values()):
            return entries
    return None


def _numbered_rows(folder: RunFolder) -> Rows:
    rows = {int(row["env_steps"]): row for row in folder.rows()}
    return {
        step: {name: float(cell) for name, cell in rows[step].items() if cell} | {"env_steps": step}
        for step in sorted(rows)
    }


def _seconds(row: dict[str, float]) -> str:
    return str(row.get("time/seconds"))


def _name(file: Path) -> str:
    return f"{file.parent.name}/{file.name}"


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _was_synced(file: Path) -> bool:
    """Tell whether `wandb sync` has left its `.synced` or `.syncstate` beside a part's file."""
    return any(file.parent.glob("*.wandb.sync*"))
