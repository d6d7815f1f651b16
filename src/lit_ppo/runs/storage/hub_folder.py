"""A policy as a folder for the Hugging Face Hub: a checkpoint's tensors in safetensors, and the rest of it in JSON.

What JSON has no form for is a mapping with one key: $tensor, $tuple, $dict, $float or $bytes.
"""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from lit_ppo.runs.storage.files import digest, write_atomically
from lit_ppo.runs.storage.migrations.old_configs import add_evaluation
from lit_ppo.support.errors import BadInput, one_line
from lit_ppo.support.imports import require

CONFIG, WEIGHTS, TRAINING_CONFIG = "config.json", "model.safetensors", "config.yaml"


def is_hub_folder(path: Path) -> bool:
    return (path / CONFIG).exists() or (path / WEIGHTS).exists()


def is_exported(path: Path) -> bool:
    """Tell a whole Hub folder from a project that only has a file of one of these names."""
    return (path / CONFIG).exists() and (path / WEIGHTS).exists()


def check_can_write(folder: Path, names: list[str]) -> None:
    """Refuse to replace a file, unless an earlier export wrote it and it has not been edited."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"--output must be a folder, but {folder} is a file.")
    config = _read_config(folder) if (folder / CONFIG).exists() else {"sha256": {}}
    written = config["sha256"]
    if CONFIG in written and written[CONFIG] != digest(json.dumps(config["checkpoint"]).encode()):
        raise BadInput(f"{folder / CONFIG} would be overwritten. Move it away, or give another --output.")
    for name in (*names, WEIGHTS):
        if (path := folder / name).exists() and written.get(name) != digest(path.read_bytes()):
            raise BadInput(f"{path} would be overwritten. Move it away, or give another --output.")


def write_hub_folder(folder: Path, checkpoint: dict[str, Any], others: dict[str, bytes]) -> None:
    """Write the checkpoint's entries, and the other files beside them."""
    from safetensors.torch import save

    tensors: dict[str, Tensor] = {}
    entries = {
        key: _to_json(entry, () if key == "state_dict" else (key,), tensors) for key, entry in checkpoint.items()
    }
    files = others | {WEIGHTS: save(tensors, metadata={"format": "pt"})}
    config = {
        "library_name": "lit_ppo",
        "sha256": {name: digest(files[name]) for name in files} | {CONFIG: digest(json.dumps(entries).encode())},
        "checkpoint": entries,
    }
    files[CONFIG] = json.dumps(config, indent=1).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial", dir=folder) as partial:  # so that a full disk changes none of them
        for name, content in files.items():
            write_atomically(Path(partial, name), content)
        for name in files:
            Path(partial, name).replace(folder / name)


def read_hub_folder(folder: Path) -> dict[str, Any]:
    require("hub", "safetensors")
    from safetensors.torch import load

    config = _read_config(folder)
    if not (path := folder / WEIGHTS).is_file():
        raise BadInput(f"{folder} lacks {WEIGHTS}.")
    if digest(weights := path.read_bytes()) != config["sha256"].get(WEIGHTS):
        raise BadInput(f"{path} is damaged, or not the one that {CONFIG} was written with. Download it again.")
    checkpoint = _from_json(config["checkpoint"], load(weights))
    add_evaluation(checkpoint, folder / TRAINING_CONFIG)
    return checkpoint


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        return {key: {**config[key]} for key in ("sha256", "checkpoint")}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(f"{folder / CONFIG} is damaged, or was not written by lit_ppo ({one_line(error)}).") from error


def _to_json(node: Any, path: tuple[str | int, ...], tensors: dict[str, Tensor]) -> Any:
    """Move the tensors into `tensors`. Those of the state dict keep their names."""
    match node:
        case Tensor():
            name = "/".join(map(str, path))
            name += f"/{len(tensors)}" if name in tensors else ""
            tensors[name] = node.detach().contiguous().clone()  # safetensors refuses tensors that share memory
            return {"$tensor": name}
        case dict() if all(isinstance(key, str) and not key.startswith("$") for key in node):
            return {key: _to_json(child, (*path, key), tensors) for key, child in node.items()}
        case dict():
            return {"$dict": _to_json([[key, child] for key, child in node.items()], path, tensors)}
        case list() | tuple():
            items = [_to_json(child, (*path, index), tensors) for index, child in enumerate(node)]
            return items if isinstance(node, list) else {"$tuple": items}
        case float() if not math.isfinite(node):
            return {"$float": str(node)}
        case bytes():
            return {"$bytes": node.hex()}
        case None | int() | float() | str():
            return node
    raise BadInput(f"The checkpoint's {'/'.join(map(str, path))} is a {type(node).__name__}, which JSON cannot hold.")


def _from_json(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case {"$tensor": name}:
            return tensors[name]
        case {"$dict": items}:
            return dict(_from_json(items, tensors))
        case {"$tuple": items}:
            return tuple(_from_json(items, tensors))
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return bytes.fromhex(text)
        case dict():
            return {key: _from_json(child, tensors) for key, child in node.items()}
        case list():
            return [_from_json(child, tensors) for child in node]
    return node
