"""Whether a run that is already in a sweep's folder is the run that the sweep would train."""

from pathlib import Path
from typing import Any

from lit_ppo.runs.storage.provenance import ALL_CALLBACKS, IMMATERIAL, SOURCE, comparable, file_hash
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.serialization import differs
from lit_ppo.support.sharing import shareable_setting
from lit_ppo.tools.report.runs import EARLIER, Run

UNSET = "not set"


def earlier_runs(folder: Path) -> list[Path]:
    return [path.parent for path in sorted(folder.glob("*/config.yaml")) if path.parent.name.isdecimal()]


def mismatch(run: Run, wanted: dict[str, Any], given: set[str], starts_at: int) -> str | None:
    """Say how the run differs from a new one with the `wanted` config, if it does.

    Args:
        given: The keys that the command sets. For any other, an older run keeps the default that it had.
        starts_at: The step that the sweep's runs start from, which is 0 unless they fork a checkpoint.
    """
    if edited := run.provenance.edited():
        return f"was trained before {next(iter(edited))} was edited"
    for path, found in run.provenance.files.items():
        if file_hash(path) not in (None, found):
            return f"started from {path} before that was replaced"
    if changes := [change for change in run.provenance.changes if change["until"] > starts_at]:
        return f"had its {changes[0]['key']} changed at step {changes[0]['until']:,}"
    kept = {key: value for key, value in run.provenance.old_defaults.items() if key not in given}
    saved = {key: value for key, value in run.config.items() if not key.startswith((f"{SOURCE}.", EARLIER))}
    now = comparable(wanted) | kept
    for key in now | {key: None for key in saved if "." in key and key.rpartition(".")[0] in now}:
        old, new = saved.get(key, UNSET), now.get(key, UNSET)
        is_set_by_a_subclass = key in ("data.env", "data.total_steps") and new is UNSET
        matters = key == ALL_CALLBACKS or not IMMATERIAL.fullmatch(key)  # one may have stopped the run early
        if matters and differs(old, new) and not is_set_by_a_subclass:
            old, new = (shareable_setting(key, value, is_message=True) for value in (old, new))
            return f"has {key} {old}, not {new}"
    return None


def start_afresh(path: Path) -> None:
    """Move a run out of the way of a new one in its folder."""
    folder = RunFolder(path)
    with folder.locked():
        folder.retire([*folder.replaceable, folder.identity_file])
