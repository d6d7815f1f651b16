"""What produced a run: the settings that can change its result, each change on a resume, and the user's source.

`report` groups runs by this record, and `sweep` and `tune` reuse a run only if it matches.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypedDict

from lit_ppo.runs.storage.user_files import imported_source, source_hash
from lit_ppo.support.imports import with_current_paths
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
