"""Finding a config by the name of its file or of a preset."""

from pathlib import Path

import lit_ppo
from lit_ppo.support.errors import BadInput, file_path, suggestion


def presets() -> Path:
    """Return the presets' folder: inside the package in a wheel, and at the root in a checkout."""
    package = Path(lit_ppo.__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def find_config(name: str) -> Path:
    """Return the file of that name, or else the preset."""
    path = file_path("--config", name)
    if path.exists() and not path.is_dir():
        return path
    shipped = {file.relative_to(presets()).with_suffix("").as_posix(): file for file in presets().rglob("*.yaml")}
    if preset := shipped.get(name):
        return preset
    nearby = [*shipped, *map(str, path.parent.glob("*.y*ml"))]
    hint = suggestion(name, nearby) or f" The presets are {', '.join(sorted(shipped))}."
    raise BadInput(f"There is no config file or preset {name!r}.{hint}")


def is_preset(path: Path) -> bool:
    """Go by the content, since a sweep's runs read a copy."""
    content = path.read_bytes() if path.is_file() else None
    return any(content == preset.read_bytes() for preset in presets().rglob("*.yaml"))
