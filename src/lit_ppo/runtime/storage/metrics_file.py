"""`metrics.csv`: one row an epoch. An empty cell is a metric with no value in that epoch."""

import csv
import io
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lit_ppo.runtime.storage.files import write_atomically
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

    def rows(self, up_to_step: float = float("inf")) -> list[dict[str, str]]:
        """Return the complete rows. A kill or a full disk can leave half of the last."""
        return [row for row in self._parse(self._read()) if int(row["env_steps"]) <= up_to_step]

    def text(self) -> str:
        """Return the header and the complete rows."""
        return _complete(self._read())

    def last_step(self) -> int:
        """Return the env steps of the last complete row, or 0. It is safe to call while a run writes the file."""
        lines = self._read(last_bytes=TAIL_BYTES).rsplit(b"\n", 2)
        if len(lines) < 3:  # the file has no row yet, or its rows are longer than that
            lines = self._read().rsplit(b"\n", 2)
        steps = lines[1].partition(b",")[0] if len(lines) == 3 else b""
        return int(steps) if steps.isdigit() else 0

    def write(self, rows: list[dict[str, str]], columns: Iterable[str] = ()) -> None:
        self._columns = list(dict.fromkeys([*ALWAYS, *(rows[0] if rows else ()), *columns]))
        self._content = bytearray(self._text([dict(zip(self._columns, self._columns, strict=True)), *rows]))
        write_atomically(self.path, bytes(self._content))

    def append(self, row: Mapping[str, float]) -> None:
        if self._content and _stamp_of(self.path) != self._stamp and self._read() != self._content:
            log.warning(f"{self.path} was deleted or changed during the run. It is written again, with every row.")
            write_atomically(self.path, bytes(self._content))
        if not row.keys() <= set(self._columns):
            self.write(self._parse(bytes(self._content) or self._read()), row)
        self._content += (line := self._text([row]))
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

    def _parse(self, content: bytes) -> list[dict[str, str]]:
        reader, rows = csv.DictReader(io.StringIO(_complete(content), newline=""), restval=""), []
        try:
            for row in reader:
                numbers = {name: float(cell) for name, cell in row.items() if cell}
                rows.append(row | {"env_steps": str(int(numbers["env_steps"]))})
        except (csv.Error, KeyError, TypeError, ValueError, OverflowError) as error:
            raise BadInput(
                f"{self.path} holds a cell that is not a number under a column's name, or no env_steps, on line "
                f"{reader.line_num}. Fix that line, or move the file away."
            ) from error
        return rows

    def _text(self, rows: Iterable[Mapping[str, object]]) -> bytes:
        text, has_return = io.StringIO(), "\r" in "".join(self._columns)  # csv would leave that name unquoted
        quoting: Any = csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL
        csv.DictWriter(text, self._columns, lineterminator="\n", quoting=quoting).writerows(rows)
        return text.getvalue().encode()


def _complete(content: bytes) -> str:
    return content[: content.rfind(b"\n") + 1].decode("utf-8-sig", errors="replace")


def _stamp_of(path: Path) -> tuple[int, ...]:
    return ((status := path.stat()).st_size, status.st_mtime_ns, status.st_ino) if path.exists() else ()
