"""Writing files, so that a crash or a full disk leaves the old one whole, and none of the user's is destroyed."""

import csv
import hashlib
import io
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from lit_ppo.support.errors import BadInput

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


def write_output(path: Path, content: bytes) -> None:
    """Write the file. One that is there is first copied, unless lit_ppo wrote it and nobody has edited it."""
    if path.is_dir():
        raise BadInput(f"{path} is a folder, so no file of that name can be written. Move it away.")
    receipt = _receipt_of(path)
    if path.exists() and (found := path.read_bytes()) != content and _read(receipt) != digest(found):
        names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
        copy = next(name for name in names if not os.path.lexists(name))
        write_atomically(copy, found)
        copy.chmod(path.stat().st_mode)
        print(f"{path} was not as lit_ppo left it, so what it held is kept as {copy}", file=sys.stderr)
    write_atomically(path, content)
    with suppress(OSError):  # without a receipt, the next write only keeps a copy too many
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(digest(content))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _receipt_of(path: Path) -> Path:
    """Return where the checksum of what was last written to `path` is kept, which leaves the user's folders clean."""
    return user_cache_path("lit_ppo") / "written" / digest(os.fsencode(path.parent.resolve() / path.name))


def _read(receipt: Path) -> str | None:
    with suppress(OSError, ValueError):
        return receipt.read_text()
    return None
