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
outline          a checksum of each entry's structure, by which a resume notices an edit
"""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_ppo.envs.wrapper_state import as_bytes, from_bytes
from lit_ppo.runs.storage.damage import REQUIRED, check_format, check_outline, outline, reading
from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.runs.storage.hub_folder import is_hub_folder, read_hub_folder
from lit_ppo.runs.storage.migrations import FORMAT_VERSION, migrate
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.plugin_state import fit_buffer
from lit_ppo.support.serialization import to_serializable
from lit_ppo.support.sharing import shareable
from lit_ppo.support.trees import map_tensors
from lit_ppo.support.user_state import unpack_state

RUN_SETTINGS = {"datamodule_hyper_parameters", "datamodule_class", "run", "buffers"}
# The keys, at any depth, under which a checkpoint holds what the config gave. A replay keeps its env's as its task.
SETTINGS = {"hyper_parameters", "datamodule_hyper_parameters", "run", "network", "task", "attributes"}
ENV_STATES = {"wrapper_states", "data.wrappers", "wrappers"}
# Format 1 holds a callback's NumPy numbers and arrays as they are. These are what rebuilds them.
NUMPY_GLOBALS: set[Any] = {np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]}
NUMPY_GLOBALS |= {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}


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
        check_outline(checkpoint, path, policy_only)
        migrate(checkpoint)
    return checkpoint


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
        if key in ENV_STATES:
            return map_tensors(_shareable_state, node)
        if type(node) is dict:
            return {cleaned(name): cleaned(child, name) for name, child in node.items()}
        return [cleaned(child) for child in node] if type(node) is list else node

    shared = cleaned(checkpoint)
    return shared | ({"outline": outline(shared)} if "outline" in shared else {})


def _shareable_state(content: torch.Tensor) -> torch.Tensor:
    """Clean a wrapper's state, which is stored as the bytes of a file."""
    return torch.tensor(as_bytes(shareable(from_bytes(content))))


def _read_file(path: Path, trust: bool, policy_only: bool) -> Any:
    if not path.is_file():
        hint = " It is a folder: a run's checkpoint is checkpoints/last.ckpt." if path.is_dir() else ""
        hint = " It is an exported policy. Use --init_from to start from its weights." if is_hub_folder(path) else hint
        raise BadInput(f"There is no checkpoint at {path}.{hint}")
    try:
        with zipfile.ZipFile(path) as archive:
            if any(entry.external_attr & 0x10 for entry in archive.infolist()):  # torch would leave it unread
                raise zipfile.BadZipFile("an entry is marked as a folder")
            return _load_policy(archive, path, trust) if policy_only else _load_all(archive, path, trust)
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


def _load_all(archive: zipfile.ZipFile, path: Path, trust: bool) -> Any:
    if archive.testzip() is not None:  # torch.load would take flipped bits for weights
        raise zipfile.BadZipFile("a checksum is wrong")
    return load_file(path, trust)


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
    kept = mapped.keys() & {"format_version", "outline", *REQUIRED, *RUN_SETTINGS} if isinstance(mapped, dict) else ()
    return map_tensors(copy, {key: mapped[key] for key in kept})


def entries_under(prefix: str, checkpoint: dict[str, Any], owner: torch.nn.Module | None = None) -> dict[str, Any]:
    """Return one submodule's part of the module's state. Given that submodule, unpack its extra state too."""
    state = checkpoint["state_dict"].items()
    entries = {key.removeprefix(prefix): value for key, value in state if key.startswith(prefix)}
    if owner is not None:
        unpack_state(entries, owner.modules(), owner.state_dict)
    return entries


def resize_buffers(module: torch.nn.Module, checkpoint: dict[str, Any], prefix: str = "") -> None:
    """Before a load, give the module's buffers their saved shapes, since they may have grown or been added."""
    owners, state = dict(module.named_modules(prefix=prefix)), checkpoint["state_dict"]
    for name in state.keys() & {*checkpoint["buffers"], *dict(module.named_buffers(prefix=prefix))}:
        path, _, own_name = name.rpartition(".")
        if path in owners:
            fit_buffer(owners[path], own_name, state[name])


def add_entries(checkpoint: dict[str, Any], policy: dict[str, Any], model: object, datamodule: object) -> None:
    checkpoint.update(format_version=FORMAT_VERSION, policy=policy, model_class=type(model).__name__)
    for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
        checkpoint[key] = to_serializable(checkpoint[key])
    if (name := type(datamodule).__qualname__) in checkpoint:
        checkpoint.update(data=checkpoint.pop(name), datamodule_class=type(datamodule).__name__)


def address_data(checkpoint: dict[str, Any], datamodule: object) -> None:
    """Put the datamodule's state under its class name, where Lightning looks for it, or a subclass would lose it."""
    if "data" in checkpoint:
        checkpoint[type(datamodule).__qualname__] = checkpoint["data"]
