"""What a file may import. It may be a stranger's, and calling what it names would run their choice of code.

Unless the user trusts it, a file may name only registered env ids, the parts in `PARTS`, our own plug-ins under their
own keys, and what the user's own files define.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from lit_ppo.envs.conventions import PACKAGES, is_id
from lit_ppo.runs.storage.hub_folder import is_exported
from lit_ppo.runs.storage.provenance import is_installed, modules_of
from lit_ppo.seams import Plugin
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import PACKAGE, find_modules_in_working_directory, resolve
from lit_ppo.support.plugins import BUILT_IN

# The modules whose envs, wrappers, networks and optimisers may be named.
PARTS = re.compile(
    r"(lit_ppo\.envs\.wrappers|torch\.optim|(gymnasium|minigrid|popgym)\.(envs|wrappers)"
    r"|mpe2|pettingzoo\.(atari|butterfly|classic|mpe|sisl|utils))(\.(?!_|test)\w+)*"
)
BASE_CLASSES = {"Env", "VectorEnv", "AECEnv", "ParallelEnv", "Module", "Optimizer"}
FUNCTIONS = {"env", "parallel_env", "raw_env", "aec_to_parallel", "parallel_to_aec", "turn_based_aec_to_parallel"}
REGISTER_IDS = {"gymnasium", "ale_py", "minigrid", "popgym"}  # as in the id ale_py:ALE/Pong-v5
SHORT_NAMES = {name for names in BUILT_IN.values() for name in names}
OUR_PARTS = re.compile(r"lit_ppo(\.(?!_)\w+)+")

# What these name is built only if it is a plug-in of the key's own kind.
SEAM_KEYS = {"body", "head", "value_head", "memory", "estimator", "proximal", "rollout_source"}
CODE_KEYS = {"env", "wrappers", "encoder", "optimizer", *SEAM_KEYS}
# These hold plug-ins by name. Their arguments may be imported too, as the mirrors of `symmetry` are.
PLUGIN_KEYS = {"signals", "extra_losses", "schedules", "batch_sources"}
NAMED_TASKS = {("data", "tasks"), ("evaluation", "tasks")}


def check_trusted(path: Path, settings: Mapping[str, Any], with_own_files: bool = True) -> None:
    """Refuse these settings, which come from the file or folder at `path`, if they name code that it may not run."""
    if with_own_files:
        find_modules_in_working_directory()
    for key, name in untrusted(settings, path if with_own_files else None):
        raise not_trusted(path, key, name)


def not_trusted(path: Path, key: str, name: str) -> BadInput:
    return BadInput(
        f"{path} names {name} as its {key}, and opening it would run that code. If you trust it, give --trust, or "
        "trust=True in Python."
    )


def untrusted(settings: Mapping[str, Any], opened: Path | None = None) -> Iterator[tuple[str, str]]:
    """Yield each key and name that needs trust. Without the path that was `opened`, the user's own files do too."""
    for key, name in _names_in(settings):
        is_allowed = _is_env_allowed if key.rpartition(".")[2] == "env" else _is_allowed
        if not is_allowed(key, name, opened):
            yield key, name


def _names_in(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield each name that would be imported, with its dotted key."""
    if isinstance(value, Mapping) and keys in NAMED_TASKS:
        for name, task in value.items():  # a task's name must not pass for a key, such as env_kwargs
            yield from _names_in(task, (*keys, repr(str(name).replace(".", " "))))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            is_argument = "class_path" in value and name not in ("class_path", "init_args")  # given beside the class
            yield from _names_in(item, (*keys, *(["init_args"] if is_argument else []), *str(name).split(".")))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names_in(item, keys)
    elif isinstance(value, str) and _is_imported(keys, value):
        yield ".".join(keys).removesuffix(".class_path"), value


def _is_imported(keys: tuple[str, ...], text: str) -> bool:
    if keys[-1] == "class_path":
        return True
    if PLUGIN_KEYS & {*keys}:
        return any(modules_of(re.split("[.:]", text.strip())[0]))
    return keys[-1] in CODE_KEYS and not {"env_kwargs", "init_args", "info_keys", "teams"} & {*keys}


def _is_env_allowed(key: str, name: str, opened: Path | None) -> bool:
    module = name.rpartition(":")[0]
    if name.partition(":")[0] in PACKAGES and module:
        return name.startswith("openspiel:") or bool(re.fullmatch(r"\w+:[\w-]+", name))  # VMAS would run a file
    if not is_id(name):
        return _is_allowed(key, name, opened)
    return not module or module in REGISTER_IDS or _is_own_module(module, opened)


def _is_allowed(key: str, name: str, opened: Path | None) -> bool:
    if name.lower() in SHORT_NAMES or (key.endswith("optimizer") and name.isidentifier()):
        return True
    if not (PARTS.fullmatch(name) or OUR_PARTS.fullmatch(name) or _is_own_module(name, opened)):
        return False
    found = resolve(key, name)
    # A module also offers all that it has imported, so what counts is where the thing was defined.
    if isinstance(found, ModuleType):
        return bool(PARTS.fullmatch(found.__name__)) or _is_own_module(found.__name__, opened)
    home = getattr(found, "__module__", None) or ""
    qualified = getattr(found, "__qualname__", "")
    if _is_own_module(home, opened):
        return True
    if isinstance(found, partial) or "<locals>" in qualified:  # it was made on the spot, in the module that is named
        return _is_own_module(name, opened) or (bool(PARTS.fullmatch(name)) and name.rpartition(".")[2] in FUNCTIONS)
    if not PARTS.fullmatch(home):
        return isinstance(found, type) and bool(OUR_PARTS.fullmatch(home)) and _suits(key, found)
    return qualified in FUNCTIONS or bool(BASE_CLASSES & {cls.__name__ for cls in getattr(found, "__mro__", ())})


def _suits(key: str, cls: type) -> bool:
    """Return whether this class of ours belongs under the key.

    Some import or load what their arguments name, and as an env they would be given any arguments at all.
    """
    *sections, last = key.split(".")
    if issubclass(cls, Plugin):
        return last in SEAM_KEYS or bool(PLUGIN_KEYS & {*sections})
    is_encoder = (
        cls.__name__ in ("Flat", "OneHot") or f"{cls.__module__}.{cls.__name__}" in BUILT_IN["encoder"].values()
    )
    return is_encoder and last == "encoder"


def _is_own_module(name: str, opened: Path | None) -> bool:
    """Return whether all that importing this name would run is the user's own."""
    if opened is None or not all(part.isidentifier() for part in name.split(".")):
        return False
    specs = [*modules_of(name)]
    files = [spec.origin for spec in specs if spec.origin or not spec.submodule_search_locations]
    return bool(files) and all(file and Path(file).is_file() and _is_own_file(Path(file), opened) for file in files)


def _is_own_file(file: Path, opened: Path) -> bool:
    """Return whether the file is under the working directory, and was neither installed nor downloaded."""
    here, folder = Path.cwd().resolve(), _folder_of(opened)
    places = {Path(os.path.abspath(file)), file.parent.resolve() / file.name, file.resolve()}  # noqa: PTH100
    if not any(place.is_relative_to(here) for place in places) or is_installed(file):
        return False
    holders = {parent for place in places for parent in place.parents}
    is_downloaded = any(is_exported(holder) for holder in holders if not here.is_relative_to(holder))
    return PACKAGE not in holders and folder not in holders and not is_downloaded


def _folder_of(opened: Path) -> Path | None:
    """Return the folder that came with the file. A lone file in the working directory, or above it, has none."""
    if opened.is_dir():
        return opened.resolve()
    folder = opened.absolute().parent.resolve()
    if folder.name == "checkpoints":
        folder = folder.parent
    is_around_us = Path.cwd().resolve().is_relative_to(folder)
    return None if is_around_us and not (folder / "run.json").exists() else folder
