"""The checkpoint format: a Lightning checkpoint with these entries added.

format_version   `FORMAT_VERSION`
policy           the spaces and network settings that rebuild the policy without an env
model_class      the name of the class that was trained: PPO, or a subclass
datamodule_class the same for the datamodule, if there was one
reference_rate   the `model.learning_rate` for which the optimisers' saved rates hold
data             the datamodule's state, under one name whatever its class is called
run              from the `fit` command only: the run's id, its whole config, and its `provenance`
buffers          the names in `state_dict` that are not weights, and so may grow
old_defaults     for a run that an older release began, the defaults that it had
"""

import io
import pickle
import reprlib
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from numbers import Real
from pathlib import Path
from types import UnionType
from typing import Any

import torch

from lit_ppo.envs.wrapper_state import as_bytes, from_bytes
from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.runs.storage.hub_folder import is_hub_folder, read_hub_folder
from lit_ppo.runs.storage.migrations.old_checkpoints import FORMAT_VERSION, NUMPY_GLOBALS, migrate
from lit_ppo.support.errors import BadInput, one_line, reading
from lit_ppo.support.sharing import shareable
from lit_ppo.support.trees import map_tensors
from lit_ppo.support.user_state import fit_buffer, unpack_state

# A type, or a dict that has at least these entries, or a list of one or more such items.
Form = type | UnionType | dict[str, "Form"] | list["Form"]
TO_ACT: dict[str, Form] = {"policy": dict, "state_dict": dict, "model_class": str}
SECTIONS = ("run", "data", "hyper_parameters", "datamodule_hyper_parameters")
PROGRESS: Form = {"total": dict, "current": dict}
TO_RESUME: dict[str, Form] = {
    "pytorch-lightning_version": str,
    "policy": {"hides_text": bool},
    "epoch": int,
    "global_step": int,
    "loops": {
        "fit_loop": {
            "state_dict": dict,
            "epoch_progress": PROGRESS,
            "epoch_loop.state_dict": dict,
            "epoch_loop.batch_progress": PROGRESS,
            "epoch_loop.manual_optimization.optim_step_progress": PROGRESS,
        }
    },
    "callbacks": dict,
    "optimizer_states": [{"state": dict, "param_groups": [{"params": list}]}],
    "lr_schedulers": list,
    "reference_rate": Real,
    "buffers": list,
    "old_defaults": dict,
    "data": {"seed": int, "history": {"epochs": int, "env_steps": int}, "ranks": list | None},
}
RUN_SETTINGS = {"datamodule_hyper_parameters", "datamodule_class", "run", "buffers"}
# The keys, at any depth, under which a checkpoint holds what the config gave. A replay keeps its env's as its task.
SETTINGS = {"hyper_parameters", "datamodule_hyper_parameters", "run", "network", "task", "attributes"}
ENV_STATES = {"wrapper_states", "data.wrappers", "wrappers"}


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(path, buffer.getbuffer())


def read_checkpoint(path: Path, trust: bool = False, policy_only: bool = False) -> dict[str, Any]:
    """Load onto the CPU. Unless `trust` is set, no code in the file is run.

    With `policy_only`, the other tensors, such as a replay of many gigabytes, are never read from the disk, and
    the path may be a folder that `export` wrote for the Hub.
    """
    if policy_only and is_hub_folder(path):
        with reading(path):
            checkpoint = read_hub_folder(path)
    else:
        checkpoint = _read_file(path, trust, policy_only)
    check_format(checkpoint, str(path))
    with reading(path):
        migrate(checkpoint)
    return checkpoint


def check_format(checkpoint: object, name: str = "This file") -> None:
    """Refuse what is no checkpoint of ours, or one of a later release."""
    if not isinstance(checkpoint, dict) or not isinstance(version := checkpoint.get("format_version"), int):
        raise BadInput(f"{name} is not a lit_ppo checkpoint.")
    if version > FORMAT_VERSION:
        raise BadInput(
            f"{name} has checkpoint format version {version}, which is newer than this lit_ppo reads "
            f"(version {FORMAT_VERSION}). Upgrade lit_ppo."
        )
    present = {key: dict for key in SECTIONS if key in checkpoint}
    for fault in _faults(checkpoint, TO_ACT | present):
        raise BadInput(f"{name} is not a whole lit_ppo checkpoint: {fault}.")


def check_resumable(checkpoint: dict[str, Any], name: str = "The checkpoint") -> None:
    """Refuse a migrated checkpoint that lacks a part of the training state. Lightning would start some afresh."""
    buffers: Form = {"state_dict": dict.fromkeys(checkpoint.get("buffers") or (), torch.Tensor)}
    for fault in chain(_faults(checkpoint, TO_RESUME), _faults(checkpoint, buffers)):
        raise BadInput(f"Training cannot resume from {name}: {fault}. --init_from can use its weights.")


@contextmanager
def restoring(path: Path, is_restored: Callable[[], bool]) -> Iterator[None]:
    """Blame the checkpoint for a missing entry. Some are first read in the epoch after the load, as Adam's are."""
    try:
        yield
    except KeyError:
        if is_restored():
            raise
        with reading(path):
            raise


def _faults(node: Any, form: Form, path: str = "") -> Iterator[str]:
    """Describe each place at which the node does not have that form."""
    if isinstance(form, dict) and isinstance(node, dict):
        places = {key: f"{path}.{key}" if path else key for key in form}
        if missing := sorted(form.keys() - node.keys()):
            yield f"it lacks {' and '.join(places[key] for key in missing)}"
        for key in sorted(form.keys() & node.keys()):
            yield from _faults(node[key], form[key], places[key])
    elif isinstance(form, list) and isinstance(node, list) and node:
        for index, item in enumerate(node):
            yield from _faults(item, form[0], f"{path}.{index}")
    elif isinstance(form, dict | list) or not isinstance(node, form):
        yield f"its entry {path} is {reprlib.repr(node)}"


def config_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the run's config. A plain Trainer's checkpoint has only the arguments of the module and the datamodule."""
    return dict(
        checkpoint.get("run", {}).get("config")
        or {"model": checkpoint["hyper_parameters"], "data": checkpoint["datamodule_hyper_parameters"]}
    )


def with_shareable_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint without the secrets and the paths in its settings. What it has learnt is left alone."""

    def cleaned(node: Any, key: Any = None) -> Any:
        if key in SETTINGS or isinstance(node, str):
            return shareable(node)
        if key in ENV_STATES:  # a wrapper's state is stored as the bytes of a file
            return map_tensors(lambda state: torch.tensor(as_bytes(shareable(from_bytes(state)))), node)
        if type(node) is dict:
            return {cleaned(name): cleaned(child, name) for name, child in node.items()}
        return [cleaned(child) for child in node] if type(node) is list else node

    return cleaned(checkpoint)


def _read_file(path: Path, trust: bool, policy_only: bool) -> Any:
    if not path.is_file():
        hint = " It is a folder: a run's checkpoint is checkpoints/last.ckpt." if path.is_dir() else ""
        hint = " It is an exported policy. Use --init_from to start from its weights." if is_hub_folder(path) else hint
        raise BadInput(f"There is no checkpoint at {path}.{hint}")
    try:
        with zipfile.ZipFile(path) as archive:
            if any(entry.external_attr & 0x10 for entry in archive.infolist()):  # torch would leave it unread
                raise zipfile.BadZipFile("an entry is marked as a folder")
            if not policy_only and archive.testzip() is not None:  # torch.load would take flipped bits for weights
                raise zipfile.BadZipFile("a checksum is wrong")
            return _load_policy(archive, path, trust) if policy_only else load_file(path, trust)
    except pickle.UnpicklingError as error:
        with reading(path):
            names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path)) or "Python objects"
        raise BadInput(
            f"{path} is not a plain lit_ppo checkpoint: opening it would run code ({names}). "
            "If you trust the file, give --trust, or trust=True in Python."
        ) from error
    except Exception as error:  # a flipped bit can make zipfile raise nearly any kind
        problem = f"it is truncated, damaged or not a checkpoint ({one_line(error)})"
        raise BadInput(f"{path} cannot be read: {problem}.") from error


def load_file(path: Path, trust: bool = False, mmap: bool = False) -> Any:
    # Leaving the block disallows its globals again, so leave out those that the user has already allowed.
    with torch.serialization.safe_globals([*NUMPY_GLOBALS - {*torch.serialization.get_safe_globals()}]):
        return torch.load(path, map_location="cpu", weights_only=not trust, mmap=mmap)


def _load_policy(archive: zipfile.ZipFile, path: Path, trust: bool) -> Any:
    """Memory-map the file, and copy out the small entries. Each tensor must match one of the archive's checksums."""
    checksums = {(entry.CRC, entry.file_size) for entry in archive.infolist()}
    for name in archive.namelist():
        if name.split("/")[1:2] != ["data"]:
            archive.read(name)  # which checks it

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        content = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        if (zlib.crc32(content.data), len(content)) not in checksums:
            raise zipfile.BadZipFile("a checksum is wrong")
        return tensor.clone()

    mapped = load_file(path, trust, mmap=True)
    kept = mapped.keys() & {"format_version", *TO_ACT, *RUN_SETTINGS} if isinstance(mapped, dict) else ()
    return map_tensors(copy, {key: mapped[key] for key in kept})


def entries_under(prefix: str, checkpoint: dict[str, Any], owner: torch.nn.Module | None = None) -> dict[str, Any]:
    """Return one submodule's part of the module's state. Given that submodule, unpack its extra state too."""
    state = checkpoint["state_dict"].items()
    entries = {key.removeprefix(prefix): value for key, value in state if key.startswith(prefix)}
    if owner is not None:
        unpack_state(entries, owner.modules(), owner.state_dict)
    return entries


def shapes_of(state: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return each entry's shape. A module's extra state may change its shape, so it counts as ()."""
    return {
        name: () if name.endswith("_extra_state") else tuple(getattr(value, "shape", ()))
        for name, value in state.items()
    }


def resize_buffers(module: torch.nn.Module, checkpoint: dict[str, Any], prefix: str = "") -> None:
    """Before a load, give the module's buffers their saved shapes, since they may have grown or been added."""
    owners = dict(module.named_modules(prefix=prefix))
    state = checkpoint["state_dict"]
    for name in state.keys() & {*checkpoint["buffers"], *dict(module.named_buffers(prefix=prefix))}:
        path, _, attribute = name.rpartition(".")
        if path in owners:
            fit_buffer(owners[path], attribute, state[name])
