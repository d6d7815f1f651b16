"""Finding and stacking config files and options, and remembering where each value came from.

jsonargparse would stack them too, but it replaces a mapping that should be merged, and keeps no record of the files.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import yaml

import lit_ppo
from lit_ppo.cli.classes import argument_types
from lit_ppo.cli.spelling import Hint, check_length, convert, dataclass_in, is_simple, is_text, kinds_of
from lit_ppo.runs.storage.migrations.old_configs import migrate_config
from lit_ppo.runs.storage.yaml_files import MAX_DEPTH, parse_yaml, read_config
from lit_ppo.support.errors import BadInput, file_path, suggestion
from lit_ppo.support.sharing import remember_secrets
from lit_ppo.support.trees import is_under

COMMAND_LINE = "the command line"
OPTIONAL_SECTION = object()  # the type of a section that null turns off, and that {} or any of its keys turns on
ON = "on"
BASE = "base"  # in a file, the preset whose values stand in for the defaults
TRUST = "--trust"
NAMED_CLASSES = ("model.extra_losses", "model.signals", "model.schedules", "data.batch_sources")


class ConfigLayer(NamedTuple):
    """A config file, or one option."""

    tree: dict[str, Any]
    source: str  # a path, or COMMAND_LINE


def keys_of(section: str, cls: type) -> dict[str, Hint]:
    """Return the config keys that are `cls`'s arguments, with their types."""
    keys: dict[str, Hint] = {}
    for name, hint in argument_types(cls).items():
        key = f"{section}.{name}"
        inner = dataclass_in(hint)
        if inner is not hint:
            keys[key] = OPTIONAL_SECTION if inner else hint
        if inner:
            keys |= keys_of(key, inner)
    return keys


class Settings:
    """Later layers replace earlier ones. Mappings, such as `data.env_kwargs`, merge instead, and `{}` empties one.

    Attributes:
        values: By dotted key, checked and converted.
        raw: The keys and texts that are left to jsonargparse: objects such as callbacks, and `key+` with an item.
        sources: The file that last set each key, or `COMMAND_LINE`. A key that only a base sets has none.
    """

    def __init__(self, types: dict[str, Hint], layers: list[ConfigLayer]) -> None:
        self.types = types
        self.values: dict[str, Any] = {}
        self.raw: list[tuple[str, str]] = []
        self.sources: dict[str, str] = {}
        self._sections = {"data", "model"} | {key[: dot.start()] for key in types for dot in re.finditer(r"\.", key)}
        for base in filter(None, map(_base_of, layers)):
            for key, value in self.flatten(base.tree):
                if self._owner(key):  # a subclass may take no such key
                    self._set(key, value, base.source)
        self.sources.clear()
        for layer in layers:
            self.add(layer._replace(tree={key: value for key, value in layer.tree.items() if key != BASE}))

    @property
    def of_base(self) -> set[str]:
        """The keys that only a base sets."""
        return self.values.keys() - self.sources.keys()

    def flatten(self, tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            key = f"{prefix}{name}"
            if key not in self._sections:
                yield key, value
                continue
            section = parse_yaml(value, key) if isinstance(value, str) else value
            if not isinstance(section, dict | None):
                raise BadInput(f"{key} must hold `key: value` lines, not {repr(value)[:100]}.")
            if self.types.get(key) is OPTIONAL_SECTION:
                yield key, None if section is None else ON
            yield from self.flatten(section or {}, f"{key}.")

    def tree(self, without: Iterable[str] = ()) -> dict[str, Any]:
        nested = (_nest(key, value) for key, value in self.values.items() if not is_under(key, without))
        return reduce(_merge, nested, {})

    def with_sources(self, error: BadInput) -> BadInput:
        """Return `error`, prefixed with the files that set the keys that it names."""
        named = [source for key, source in self.sources.items() if re.search(rf"\b{re.escape(key)}\b", str(error))]
        files = [source for source in dict.fromkeys(named) if source != COMMAND_LINE]
        return BadInput(f"{', '.join(files)}: {error}") if files else error

    def add(self, layer: ConfigLayer) -> None:
        seen: set[str] = set()
        try:
            for key, value in self.flatten(layer.tree):
                if key in seen:
                    raise BadInput(f"the key {key} is repeated.")
                seen.add(key)
                remember_secrets(value, key)
                if key != "ckpt_path" or value is not None:  # the line from `--print_config` must not undo the option
                    self._set(key, value, layer.source)
        except BadInput as error:
            raise BadInput(str(error) if layer.source == COMMAND_LINE else f"{layer.source}: {error}") from error

    def _set(self, key: str, value: Any, source: str) -> None:
        owner = self._owner(key)
        if owner is None or key.count(".") > MAX_DEPTH:
            raise BadInput(f"unknown key {ascii(key)[1:-1][:100]}.{self._suggest(key, value)}")
        self.sources[owner] = source
        hint = self.types[owner]
        if hint is OPTIONAL_SECTION and value is ON:
            self.values[key] = {}
        elif hint is OPTIONAL_SECTION:
            self.values = {known: kept for known, kept in self.values.items() if not is_under(known, [key])}
            self.values[key] = None
        elif key.endswith("+") or not is_simple(hint):
            self.raw.append((key, _checked_text(key, value)))
        elif dict in kinds_of(hint):
            self.values[owner] = self._merged(owner, key, value, source)
        elif key == owner:
            self.values[key] = convert(key, value, hint)
        else:
            raise BadInput(f"unknown key {key}: {owner} has no keys of its own.")

    def _owner(self, key: str) -> str | None:
        """Return the known key that this one is, or that it sets an entry of or appends to."""
        if key in self.types:
            return key
        return next((known for known in self.types.keys() - self._sections if is_under(key, [known])), None)

    def _merged(self, owner: str, key: str, value: Any, source: str) -> Any:
        """Return the value of the mapping `owner` once `key`, which is it or one of its entries, is set."""
        if key != owner:
            item = parse_yaml(value, key) if source == COMMAND_LINE and isinstance(value, str) else value
            value = _nest(key.removeprefix(f"{owner}."), item)
        hint = self.types[owner]
        value = convert(owner, {} if value is None and NoneType not in kinds_of(hint) else value, hint)
        old = self.values.get(owner)
        if isinstance(old, str) and str in kinds_of(hint):
            old = {"class_path": old}
        elif isinstance(old, list) and owner == "data.info_keys":
            old = dict.fromkeys(old, "last")
        if not (isinstance(old, dict) and isinstance(value, dict) and value):
            return value
        is_same_class = value.get("class_path") in (None, old.get("class_path"))
        return _merge(old, value, has_classes=owner in NAMED_CLASSES) if is_same_class else value

    def _suggest(self, key: str, value: Any) -> str:
        if "\xa0" in key:
            return " It holds a non-breaking space; use plain spaces."
        name = key.rpartition(".")[2]
        if elsewhere := [known for known in self.types if known.rpartition(".")[2] == name]:
            return f" Did you mean {' or '.join(elsewhere)}?"
        return suggestion(key, self._sections if isinstance(value, dict) else ()) or suggestion(key, self.types)


def read_arguments(arguments: list[str], types: dict[str, Hint]) -> tuple[list[ConfigLayer], list[str]]:
    """Return each config file and option in order, and the flags that take no value."""
    layers: list[ConfigLayer] = []
    flags: list[str] = []
    text_keys = {key for key, hint in types.items() if is_text(hint)}
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, value = argument.partition("=")
        if name in ("-h", "--help", "--print_config", TRUST) or name.endswith(".help"):
            flags += [argument, *(remaining if name.endswith(".help") else ())]
            continue
        if not name.startswith("--"):
            raise BadInput(f"unexpected argument {argument!r}. Options look like --config FILE or --data.env ID.")
        if not has_value and (value := next(remaining, "--")).startswith("--"):
            hint = "" if "." in name else suggestion(name, ["--help", "--print_config"])
            raise BadInput(f"{name} needs a value.{hint}")
        if name == "--config":
            path = find_config(value)
            layers.append(ConfigLayer(migrate_config(read_config(path, text_keys)), str(path)))
        else:
            layers.append(ConfigLayer({name.removeprefix("--"): value}, COMMAND_LINE))
    return layers, flags


def presets() -> dict[str, Path]:
    """Return the presets by name. They are inside the package in a wheel, and at the root in a checkout."""
    package = Path(lit_ppo.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in folder.rglob("*.yaml")}


def find_config(name: str) -> Path:
    """Return the file of that name, or else the preset."""
    path = file_path("--config", name)
    if path.exists() and not path.is_dir():
        return path
    if preset := presets().get(name):
        return preset
    nearby = [*presets(), *map(str, path.parent.glob("*.y*ml"))]
    hint = suggestion(name, nearby) or f" The presets are {', '.join(sorted(presets()))}."
    raise BadInput(f"There is no config file or preset {name!r}.{hint}")


def is_preset(path: Path) -> bool:
    """A preset goes by its content, since a sweep copies it."""
    return path.is_file() and path.read_bytes() in map(Path.read_bytes, presets().values())


def _base_of(layer: ConfigLayer) -> ConfigLayer | None:
    """Only a preset can be a base, so a shared config cannot use one to get around the check of its imports."""
    if (name := layer.tree.get(BASE)) is None:
        return None
    if (path := presets().get(str(name))) is None:
        hint = suggestion(str(name), presets())
        raise BadInput(f"{layer.source}: {BASE} must name a preset or an overlay, not {repr(name)[:100]}.{hint}")
    tree = read_config(path)
    if BASE in tree:
        raise BadInput(f"{layer.source}: {name} cannot be a {BASE}, since it has one. Give it with --config instead.")
    return ConfigLayer(tree, str(path))


def _checked_text(key: str, value: Any) -> str:
    """Return a value as text for jsonargparse, which has no limits of its own."""
    try:
        check_length(key, parse_yaml(value, key) if isinstance(value, str) else value)
    except BadInput as error:
        if not isinstance(error.__cause__, yaml.YAMLError):  # that parser takes what is not YAML for plain text
            raise
    return value if isinstance(value, str) else json.dumps(value)


def _nest(key: str, value: Any) -> dict[str, Any]:
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _merge(old: Any, new: Any, has_classes: bool = False) -> Any:
    """Merge mappings. With `has_classes`, new arguments go to the earlier class, and a new class starts afresh."""
    if has_classes and isinstance(new, dict):
        old = {"class_path": old} if isinstance(old, str) else old
        if isinstance(old, dict) and "class_path" in old.keys() & new.keys() and old["class_path"] != new["class_path"]:
            return new
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merge(old.get(key), value, has_classes) for key, value in new.items()}
