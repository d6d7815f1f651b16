"""Writing a file where the user asks for it, without destroying one that is theirs."""

import hashlib
import os
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from platformdirs import user_cache_path

from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.support.errors import BadInput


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
