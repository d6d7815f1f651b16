"""A run's folder: where things are in it, who may write to it, and its `metrics.csv`, which has one row an epoch."""

import csv
import io
import json
import logging
import math
import re
import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.support.errors import BadInput

log = logging.getLogger(__name__)

BASE_CLASSES = {"model_class": "PPO", "datamodule_class": "RolloutDataModule"}  # by their key in run.json
IDENTITY_TYPES: dict[str, type] = dict.fromkeys(("id", "forked_from", "failed", "needs_a_team", *BASE_CLASSES), str)
IDENTITY_TYPES |= dict.fromkeys(("total_steps", "finished_at", "ended_at"), int)
IDENTITY_TYPES |= {"source": dict, "files": dict, "changes": list, "old_defaults": dict}
IDENTITY_TYPES |= dict.fromkeys(("is_sampled", "is_log_std_auto"), bool)

ALWAYS = ("env_steps", "episode/return", "episode/length", "episode/cost", "eval/return", "ppo/explained_variance")
TAIL_BYTES = 16_384  # `last_step` reads this much of the file's end, since a progress bar calls it every second


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.last = path / "checkpoints" / "last.ckpt"
        self.best = path / "checkpoints" / "best.ckpt"
        self.videos = path / "videos"
        self.superseded = path / "superseded"
        self.replaceable = (self.config, self.metrics, self.last, self.best)  # what training overwrites
        self.wandb_delivered = path / "wandb" / "delivered_step"  # W&B is known to have the rows up to this
        self.identity_file = path / "run.json"  # W&B needs the id before there is a checkpoint to hold it
        self.metrics_file = MetricsFile(self.metrics)
        self._written: dict[Path, bytes] = {}  # by this process
        self._lock = FileLock(path / ".lock", timeout=0)

    def check_layout(self) -> None:
        """Refuse a folder in the place of a file, or the reverse, before training runs into it."""
        folders = (self.last.parent, self.videos, self.superseded)
        for path in filter(Path.exists, (*self.replaceable, *folders)):
            if path.is_dir() != (path in folders):
                raise BadInput(f"{path} should be a {'folder' if path in folders else 'file'}. Move it away.")

    def identity(self) -> dict[str, Any]:
        """Return the `id` of the run that is here, and what it was `forked_from`. It is empty if there is no run."""
        if self.identity_file.exists():
            return self.metadata()
        from lit_ppo.runs.storage.checkpoints import read_checkpoint  # only here, so that `report` needs no torch

        run = read_checkpoint(self.last).get("run") if self.last.exists() else None
        return {"id": run["id"]} if run else {}

    def metadata(self) -> dict[str, Any]:
        """Return the entries of `run.json`, such as `model_class`, without opening a checkpoint."""
        if not self.identity_file.exists():
            return {}
        damaged = BadInput(f"{self.identity_file} is damaged. Delete it: last.ckpt also holds the run's id.")
        try:
            entries = {**json.loads(self.identity_file.read_bytes())}
        except (ValueError, TypeError, RecursionError, IsADirectoryError) as error:
            raise damaged from error
        if not entries.get("id") or any(
            type(entries.get(key, cls())) is not cls for key, cls in IDENTITY_TYPES.items()
        ):
            raise damaged
        return entries

    def rows(self) -> list[dict[str, str]]:
        """Return the complete rows of metrics.csv."""
        metadata = self.metadata()
        ended_at = metadata.get("ended_at", metadata.get("finished_at")) if metadata else math.inf
        return self.metrics_file.rows(ended_at=ended_at)

    def keep(self, paths: Iterable[Path]) -> None:
        """Copy those of these files that exist to a new folder under superseded/, before they are replaced."""
        if found := [path for path in paths if path.exists()]:
            kept = self.superseded / new_name()
            for path in found:
                write_atomically(kept / path.name, path.read_bytes())
            log.info(f"What this replaces is kept in {kept}: {', '.join(path.name for path in found)}.")

    def retire(self, paths: Iterable[Path]) -> None:
        """Move these files to superseded/."""
        self.keep(paths := [*paths])
        for path in paths:
            path.unlink(missing_ok=True)

    def write_video(self, steps: int, content: bytes) -> None:
        path = self.videos / f"{steps}.mp4"
        if path.exists() and path.read_bytes() != content:
            self.keep([path])
        write_atomically(path, content)

    def write_identity(self, identity: dict[str, Any]) -> None:
        self.write(self.identity_file, json.dumps(identity, indent=1).encode())

    def write(self, path: Path, content: bytes) -> None:
        """Write a small file, which `add_row` puts back if it is deleted."""
        write_atomically(path, content)
        self._written[path] = content

    def add_row(self, row: Mapping[str, float]) -> None:
        for path in [path for path in self._written if not path.exists()]:
            if not Path(self._lock.lock_file).exists():  # the whole folder was deleted
                self._lock.release()
                self._acquire()
            log.warning(f"{path} was deleted during the run. It is written again.")
            write_atomically(path, self._written[path])
        if self.metrics_file.was_changed():
            self.keep([self.metrics])
        self.metrics_file.append(row)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other processes out. The system frees the lock however this process dies."""
        self._acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise BadInput(f"{self.path} is in use by another process. Stop that, or use another folder.") from error
        except OSError as error:
            raise BadInput(f"run_dir {self.path} cannot be used: {error.strerror}.") from error


def new_name() -> str:
    """Return the time, with a suffix that keeps apart folders which are made in the same second."""
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


class MetricsFile:
    """Remembers what it has written, and puts that back if the file is changed between two rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []
        self._content = bytearray()
        self._stamp: tuple[int, ...] | None = None  # the file's size, time and inode when it last held `_content`

    def rows(self, up_to_step: float = math.inf, ended_at: float | None = None) -> list[dict[str, str]]:
        """Return the complete rows, in order.

        A last row with no line end may be half of one, left by a kill or a full disk, or an editor may have dropped
        the line end. It counts if the run is known to have `ended_at` its step. Infinity stands for any step.
        """
        return [row for row in self._parse(self._read(), ended_at) if int(row["env_steps"]) <= up_to_step]

    def text(self) -> str:
        return self._read().decode("utf-8-sig", errors="replace")

    def was_saved_again(self) -> bool:
        """Return whether another program has written the file, so that writing its rows again would lose something."""
        content = self._read()
        if not (rows := self._parse(content)):
            return False
        return _as_text(rows[0], [_header(rows[0]), *rows]) != content[: content.rfind(b"\n") + 1]

    def was_changed(self) -> bool:
        """Return whether the file no longer holds what this object wrote."""
        return bool(self._content) and _stamp_of(self.path) != self._stamp and self._read() != self._content

    def last_step(self) -> int:
        """Return the env steps of the last complete row, or 0, for a progress bar. The run may be writing the file."""
        lines = self._read(last_bytes=TAIL_BYTES).rsplit(b"\n", 2)
        if len(lines) < 3:  # the file has no row yet, or its rows are longer than that
            lines = self._read().rsplit(b"\n", 2)
        steps = lines[1].partition(b",")[0] if len(lines) == 3 else b""
        return int(steps) if steps.isdigit() else 0

    def write(self, rows: list[dict[str, str]], columns: Iterable[str] = ()) -> None:
        self._columns = list(dict.fromkeys([*ALWAYS, *(rows[0] if rows else ()), *columns]))
        self._content = bytearray(_as_text(self._columns, [_header(self._columns), *rows]))
        write_atomically(self.path, bytes(self._content))

    def append(self, row: Mapping[str, float]) -> None:
        if self.was_changed():
            log.warning(f"{self.path} was deleted or changed during the run. It is written again, with every row.")
            write_atomically(self.path, bytes(self._content))
        if not row.keys() <= set(self._columns):
            self.write(self._parse(bytes(self._content) or self._read()), row)
        self._content += (line := _as_text(self._columns, [row]))
        with self.path.open("ab") as file:
            file.write(line)
        # If the file was cut while the row was being added, the next row finds that out.
        self._stamp = stamp if (stamp := _stamp_of(self.path))[:1] == (len(self._content),) else None

    def _read(self, last_bytes: int | None = None) -> bytes:
        try:
            if not self.path.exists():
                return b""
            with self.path.open("rb") as file:
                if last_bytes:
                    file.seek(max(file.seek(0, io.SEEK_END) - last_bytes, 0))
                return file.read()
        except OSError as error:
            raise BadInput(f"{self.path} cannot be read: {error.strerror}.") from error

    def _parse(self, content: bytes, ended_at: float | None = None) -> list[dict[str, str]]:
        lines = io.StringIO(content.decode("utf-8-sig", errors="replace"), newline="").readlines()
        unended = lines.pop() if lines and not lines[-1].endswith(("\n", "\r")) else ""
        delimiter = max(",;\t", key=(lines[0] if lines else "").count)  # a spreadsheet goes by its locale
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        filled = (cells for cells in reader if "".join(cells).strip())
        try:
            names = [name.strip(" ") for name in next(filled, [])]
            rows = [_row(names, cells, delimiter) for cells in filled]
            with suppress(ValueError):
                cells = next(csv.reader([unended], delimiter=delimiter, skipinitialspace=True))
                last = _row(names, cells, delimiter)
                was_sorted = bool(rows) and int(last["env_steps"]) < int(rows[-1]["env_steps"])
                if len(cells) == len(names) and (was_sorted or ended_at in (int(last["env_steps"]), math.inf)):
                    rows.append(last)
        except (csv.Error, ValueError) as error:
            raise BadInput(
                f"{self.path} {error}, on line {reader.line_num}. Fix that, or move the file away."
            ) from error
        return sorted(rows, key=lambda row: int(row["env_steps"]))


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    """Return the cells by name, spelt as Python does. It raises a ValueError unless they are numbers."""
    if "env_steps" not in names:
        raise ValueError("does not begin with a line that names the column env_steps, and has data")
    row = {}
    for index, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="")):
        if index == 0 and not name:  # pandas numbers the rows there
            continue
        cell = cell.strip().replace(",", ".") if delimiter == ";" else cell.strip()  # semicolons go with decimal commas
        if cell and not (name and _is_number(cell)):
            raise ValueError(f"holds {cell[:40]!r} under {name or 'no name'}, which is not a column's number")
        if name:
            row[name] = cell
    steps = row["env_steps"]
    # With its thousands grouped, as in 2.000, the other cells could be read in two ways.
    if not steps or not float(steps).is_integer() or re.fullmatch(r"\d{1,3}\.\d{3}", steps):
        raise ValueError(f"holds {steps!r} under env_steps, which is not a plain whole number")
    return row | {"env_steps": str(int(float(steps)))}


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _header(names: Iterable[str]) -> dict[str, str]:
    return {name: name for name in names}


def _as_text(names: Collection[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    text = io.StringIO()
    has_return = "\r" in "".join(names)  # csv would leave that name unquoted
    writer = csv.DictWriter(
        text, list(names), lineterminator="\n", quoting=csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL
    )
    writer.writerows(rows)
    return text.getvalue().encode()


def _stamp_of(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ino
