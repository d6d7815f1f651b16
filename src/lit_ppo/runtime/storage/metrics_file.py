"""`metrics.csv`: one row an epoch. An empty cell is a metric with no value in that epoch."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from lit_ppo.runtime.storage.files import write_atomically
from lit_ppo.support.errors import BadInput

ALWAYS = ("env_steps", "episode/return", "episode/length", "episode/cost", "eval/return", "ppo/explained_variance")


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def rows(self, up_to_step: float = float("inf")) -> list[dict[str, str]]:
        """Return the complete rows. A kill or a full disk can leave half of the last."""
        text = self.path.read_text("utf-8-sig", errors="replace") if self.path.exists() else ""
        try:
            rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
            return [row for row in rows if float(row["env_steps"]) <= up_to_step]
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            raise BadInput(f"{self.path} was changed and has no readable env_steps column. Move it away.") from error

    def write(self, rows: list[dict[str, str]], columns: Iterable[str] = ()) -> None:
        self._columns = list(dict.fromkeys([*ALWAYS, *(rows[0] if rows else ()), *columns]))
        write_atomically(self.path, self._text([dict(zip(self._columns, self._columns, strict=True)), *rows]).encode())

    def append(self, row: Mapping[str, float]) -> None:
        if not row.keys() <= set(self._columns):
            self.write(self.rows(), row)
        with self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._text([row]))

    def _text(self, rows: Iterable[Mapping[str, object]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
