"""What produced a run: the settings that can change its result, each change on a resume, and the user's source.

`report` groups runs by this record, and `sweep` and `tune` reuse a run only if it matches.
"""

import ast
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict

from lit_ppo.support.imports import PACKAGE, with_current_paths
from lit_ppo.support.sharing import without_credentials

SOURCE = "source"  # a module's hash is compared as if it were the setting source.<module>
ALL_CALLBACKS = "callbacks"  # unlike trainer.callbacks, this setting also has the onlookers
# These keys change neither what is learnt nor what a score means. Any other may.
IMMATERIAL = re.compile(
    r"(seed_everything|run_dir|ckpt_path|callbacks|wandb|checkpoint|model\.compile"
    r"|evaluation\.(every_steps|episodes|video|num_envs)|data\.(value_batch_size|start_method|num_workers|info_keys)"
    r"|trainer\.(accelerator|strategy|logger|profiler|default_root_dir|max_epochs|max_time|log_every_n_steps|enable_\w+"
    r"|deterministic|benchmark|detect_anomaly|barebones|model_registry|inference_mode|use_distributed_sampler"
    r"|limit_(val|test|predict)_batches|val_check_interval|check_val_every_n_epoch|num_sanity_val_steps))(\..*)?"
)
# The callbacks that only watch or stop a run. A report marks a run that was stopped early.
ONLOOKERS = re.compile(
    r"(pytorch_lightning|lit_ppo)\..*\.(\w*(Monitor|ProgressBar|ModelSummary|Checkpoint)|Timer|EarlyStopping|Pruning)"
)

OURS = PACKAGE.name  # a checkout of lit_ppo is the user's to edit, and counts as one file
NOT_TRAINING = ("cli", "tools")  # its folders that cannot change what is learnt
GENERATED = ("_remote_module_", "__editable__")  # the modules that torch and pip write
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()

# By module, its spec and its hash when it was first seen. An edit after the import does not change what runs.
_hashes: dict[str, tuple[object, str | None]] = {}


class Change(TypedDict):
    """A setting or a module that a resume changed."""

    key: str
    was: str
    until: int  # the env steps at which it changed


@dataclass
class Provenance:
    """What a run's config does not say. It is in `run.json`, and in each checkpoint as it was then.

    Attributes:
        source: A hash of each of the user's modules that the run imported. A run of format 1 or 2 has none.
        files: A hash of the weights that it started from, by their path.
        changes: What resumes have changed.
        old_defaults: The defaults of the release that began the run, where today's differ.
    """

    source: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    old_defaults: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, entries: Mapping[str, Any]) -> "Provenance":
        return cls(
            **with_current_paths({entry.name: entries[entry.name] for entry in fields(cls) if entry.name in entries})
        )

    def edited(self) -> dict[str, str]:
        """Return the present hash of each module that is no longer as the run had it."""
        now = {name: source_hash(name) for name in self.source}
        return {name: found for name, found in now.items() if found and found != self.source[name]}

    def note_resume(self, steps: int, settings: Mapping[str, tuple[Any, Any]]) -> None:
        """Record the edited modules, and those of the changed settings that matter. Each is a pair of old and new."""
        edited = self.edited()
        earlier = {f"{SOURCE}.{name}": self.source[name] for name in edited}
        for key, values in settings.items():
            old, new = (comparable({key: value}) | {ALL_CALLBACKS: None} for value in values)
            if not IMMATERIAL.fullmatch(key) and repr(old) != repr(new) and old != new:
                earlier[key] = without_credentials(values[0])
        self.changes += [Change(key=key, was=str(value), until=steps) for key, value in earlier.items()]
        self.source |= edited

    def note_imports(self, with_script: bool) -> None:
        """Add the modules that have been imported since the last call."""
        self.source = imported_source(with_script) | self.source


def file_hash(path: str) -> str | None:
    """Return the hash of a checkpoint, or of a Hub folder's weights, or None if it is gone."""
    file = Path(path).expanduser()
    file = next(file.glob("*.safetensors"), file) if file.is_dir() else file
    if not file.is_file():
        return None
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:12]


def env_name(data: Mapping[str, Any], default: str) -> str:
    """Name the env of a config's `data`, or the envs of its tasks."""
    env, tasks = data.get("env", default), data.get("tasks")
    envs = (
        [task.get("env") or env for task in tasks.values() if isinstance(task, dict)] if isinstance(tasks, dict) else []
    )
    return " and ".join(sorted({*map(str, envs or [env])}))


def comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings by dotted key, spelt so that two that mean the same are equal."""
    settings = dict(_flatten(without_credentials(config)))
    if isinstance(devices := settings.get("trainer.devices"), list):
        settings["trainer.devices"] = len(devices)  # which GPUs they are does not matter
    if settings.get("trainer.precision") in (32, "32", "32-true"):
        settings["trainer.precision"] = None
    if isinstance(callbacks := settings.get("trainer.callbacks"), list):
        settings["trainer.callbacks"] = [callback for callback in callbacks if not _is_onlooker(callback)] or None
    if "trainer.callbacks" in settings:
        settings[ALL_CALLBACKS] = callbacks or None
    return settings


def _is_onlooker(callback: Any) -> bool:
    return isinstance(callback, Mapping) and bool(ONLOOKERS.fullmatch(str(callback.get("class_path"))))


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value by dotted key. A section is yielded too, as {}, so that it differs from one that is null."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key == "trainer.callbacks" and isinstance(value, dict):
            value = [value]
        yield key, {} if isinstance(value, dict) else value
        if isinstance(value, dict):
            yield from _flatten(value, f"{key}.")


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
