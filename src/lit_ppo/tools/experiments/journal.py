"""Opening a study's storage. A journal file stays readable although a full disk cuts a write short."""

from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from lit_ppo.runs.storage.files import write_atomically

RECORD_START = b'{"op_code"'


class Journal(JournalFileBackend):
    """Drops half a record before it appends. Optuna would join the two, and could then read neither."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = FileLock(f"{path}.flock")  # Optuna's own lock would outlive a killed process by half a minute
        super().__init__(str(path), self.lock)  # type: ignore[arg-type]  # it has the two methods that Optuna calls
        with self.lock:
            lines = path.read_bytes().splitlines(keepends=True)
            # Another writer may have joined them already. Then the line ends with the whole record.
            mended = [line[max(line.rfind(RECORD_START), 0) :] for line in lines]
            if mended != lines:
                write_atomically(path, b"".join(mended))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.lock:
            with self.path.open("r+b") as file:
                file.seek(max(self.path.stat().st_size - 1, 0))
                if file.read() not in (b"", b"\n"):
                    file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            super().append_logs(logs)


def open_storage(location: str) -> BaseStorage:
    """Open a database by its URL, or a journal by its path."""
    if "://" in location:
        return RDBStorage(location)
    (path := Path(location).expanduser()).parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not RECORD_START.startswith(path.read_bytes()[: len(RECORD_START)]):  # Optuna would append
        raise ValueError(f"{path} is not a study's journal. For a database, give a URL such as sqlite:///{path}")
    return JournalStorage(Journal(path))
