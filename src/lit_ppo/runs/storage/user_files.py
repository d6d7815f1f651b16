"""The user's own Python files: finding them without running them, and telling when they were edited."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from lit_ppo.support.imports import PACKAGE

OURS = PACKAGE.name  # a checkout of lit_ppo is the user's to edit, and counts as one file
NOT_TRAINING = ("cli", "tools")  # its folders that cannot change what is learnt
GENERATED = ("_remote_module_", "__editable__")  # the modules that torch and pip write
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()

# By module, its spec and its hash when it was first seen. An edit after the import does not change what runs.
_hashes: dict[str, tuple[object, str | None]] = {}


def modules_of(path: str) -> Iterator[ModuleSpec]:
    """Yield the packages and the module that importing a dotted path would run, and run none of them."""
    first, *others = path.split(".")
    try:
        spec = find_spec(first)
    except (ImportError, ValueError):  # such as for `__main__`
        return
    for name in others:
        if spec is None:
            return
        yield spec
        folders = spec.submodule_search_locations
        found = PathFinder.find_spec(name, list(folders)) if folders else None
        if found is not None:
            found.name = f"{spec.name}.{name}"
            found.submodule_search_locations = (
                _folders_named(name, folders) if found.submodule_search_locations else None
            )
        spec = found
    if spec is not None:
        yield spec


def is_installed(file: Path) -> bool:
    """Return whether the file is of Python or of an installed package, which a venv may put anywhere."""
    return bool({"site-packages", "dist-packages"} & {*file.parts}) or file.resolve().is_relative_to(STANDARD_LIBRARY)


def imported_source(with_script: bool) -> dict[str, str]:
    """Return a hash of each of the user's modules that this process has imported, by its name."""
    names = [name for name in [*sys.modules] if name.partition(".")[0] not in (OURS, "__main__", "__mp_main__")]
    names = [OURS, *(["__main__"] if with_script else []), *sorted(names)]
    return {name: found for name in names if not _is_of_a_library(name) and (found := source_hash(name))}


def source_hash(name: str) -> str | None:
    """Return the hash of the code that this module runs, or would run. It is None unless the module is the user's."""
    if name == OURS:
        return _hash_of_the_checkout()
    if name not in sys.modules:
        spec = next((found for found in modules_of(name) if found.name == name), None)
        return _hash_of(spec and spec.origin)
    attributes = _attributes(sys.modules[name])
    if name not in _hashes or _hashes[name][0] is not attributes.get("__spec__"):
        _hashes[name] = attributes.get("__spec__"), _hash_of(attributes.get("__file__"))
    return _hashes[name][1]


def _is_of_a_library(name: str) -> bool:
    """Go by the package, since a library may also import files that it has generated, as torch's compiler does."""
    return name.startswith(GENERATED) or _is_library(name.partition(".")[0])


@cache
def _is_library(package: str) -> bool:
    file = _attributes(sys.modules.get(package)).get("__file__")
    return isinstance(file, str) and is_installed(Path(file))


def _attributes(module: object) -> dict[str, Any]:
    """Some modules load lazily, and a plain look-up would run them."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _folders_named(name: str, parents: list[str] | None) -> list[str]:
    return [str(Path(parent, name)) for parent in parents or () if Path(parent, name).is_dir()]


def _hash_of(file: object) -> str | None:
    """Comments and layout do not count."""
    if not isinstance(file, str) or not file.endswith(".py") or is_installed(Path(file)):
        return None
    with suppress(OSError):
        content = Path(file).read_bytes()
        with suppress(SyntaxError, ValueError, RecursionError):
            content = ast.unparse(ast.parse(content)).encode()
        return _short_hash(content)
    return None


@cache
def _hash_of_the_checkout() -> str | None:
    if is_installed(PACKAGE):
        return None
    files = (file for file in sorted(PACKAGE.rglob("*.py")) if file.relative_to(PACKAGE).parts[0] not in NOT_TRAINING)
    return _short_hash(b"".join(file.read_bytes() for file in files))


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
