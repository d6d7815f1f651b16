"""Writing files, so that a crash or a full disk leaves the old one whole."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FORMULA = re.compile(r"(?!-[0-9.]+(e[-+]?[0-9]+)?\Z)\s*[-+=@]")  # but not a negative number


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write beside `path`, sync, then rename over it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")  # a fixed name, so that killed runs leave at most one
    try:
        with partial.open("wb") as file:
            file.write(content)
        sync(partial)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    if os.name == "posix":
        sync(path.parent)  # the rename itself must survive a power cut


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    """Return a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    csv.writer(text).writerows([f"'{cell}" if FORMULA.match(str(cell)) else cell for cell in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def sync(path: Path) -> None:
    """Wait until what was written to `path` is on the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
