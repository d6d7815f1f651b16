"""`metrics.csv`: one row an epoch. An empty cell is a metric with no value in that epoch."""

import csv
import io
import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.support.errors import BadInput

log = logging.getLogger(__name__)

ALWAYS = ("env_steps", "episode/return", "episode/length", "episode/cost", "eval/return", "ppo/explained_variance")
TAIL_BYTES = 16_384  # `last_step` reads this much of the file's end, since a progress bar calls it every second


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
    return ((status := path.stat()).st_size, status.st_mtime_ns, status.st_ino) if path.exists() else ()
