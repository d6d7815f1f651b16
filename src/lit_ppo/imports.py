"""Finding the classes and functions that a config names."""

import importlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

from lit_ppo.errors import BadInput, one_line


def find_modules_in_working_directory() -> None:
    """`python -m` does this by itself; a console script does not."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()


def resolve(key: str, path: str) -> Any:
    """Import `package.module.name`, which the config gives under `key`."""
    find_modules_in_working_directory()
    module, _, name = path.rpartition(".")
    try:
        # With the colon, an error inside the user's module is reported rather than taken for a missing name.
        return pkgutil.resolve_name(f"{module}:{name}" if module else path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise BadInput(f"{key}: cannot import {path!r} ({one_line(error)}).") from error
