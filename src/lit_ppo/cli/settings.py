"""Stacking config files and options, and remembering where each value came from.

LightningCLI would do the stacking too, but it takes abbreviations and repeated keys, refuses 1e6, and answers a typo
with a page of usage.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from types import NoneType
from typing import Any, get_type_hints

import yaml

from lit_ppo.cli.config_file import find_config
from lit_ppo.cli.values import check_length, convert, is_simple, is_text, kinds_of
from lit_ppo.runs.storage.old_configs import migrate_config
from lit_ppo.runs.storage.yaml_files import MAX_DEPTH, parse_yaml, read_config
from lit_ppo.support.errors import BadInput, suggestion
from lit_ppo.support.sharing import remember_secrets

COMMAND_LINE = "the command line"
OPTIONAL_SECTION = object()  # the type of a section that null turns off, and that {} or any of its keys turns on
ON = "on"
TRUST = "--trust"
NAMED_CLASSES = ("model.extra_losses", "model.signals", "model.schedules", "data.batch_sources")


def keys_of(section: str, cls: type) -> dict[str, Any]:
    """Return the config keys that are `cls`'s arguments, with their types."""
    hints = get_type_hints(cls.__init__)  # type: ignore[misc]
    keys: dict[str, Any] = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):  # a subclass passes these on
            keys = keys_of(section, cls.__mro__[1]) | keys
            continue
        key, hint = f"{section}.{name}", hints.get(name, type(parameter.default))
        inner = next(filter(dataclasses.is_dataclass, kinds_of(hint)), None)
        if inner is None:
            keys[key] = hint
        else:
            keys |= ({} if inner is hint else {key: OPTIONAL_SECTION}) | keys_of(key, inner)  # type: ignore[arg-type]
    return keys


class Settings:
    """Later values replace earlier ones. Mappings, such as `data.env_kwargs`, merge instead, and `{}` empties one.

    Attributes:
        values: By dotted key, checked and converted.
        raw: Options that are left to Lightning's parser: its own objects, `key+=item`, `--help` and `--print_config`.
        sources: The file that last set each key, or `COMMAND_LINE`.
    """

    def __init__(self, types: dict[str, Any]) -> None:
        self.types = types
        self.values: dict[str, Any] = {}
        self.raw: list[str] = []
        self.sources: dict[str, str] = {}

    def add(self, tree: Mapping[str, Any], source: str) -> None:
        seen: set[str] = set()
        try:
            for key, value in self.flatten(tree):
                if key in seen:
                    raise BadInput(f"the key {key} is repeated.")
                seen.add(key)
                remember_secrets(value, key)
                self._set(key, value, source)
        except BadInput as error:
            raise BadInput(str(error) if source == COMMAND_LINE else f"{source}: {error}") from error

    def flatten(self, tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            key = f"{prefix}{name}"
            if not any(known.startswith(f"{key}.") for known in self.types):
                yield key, value
                continue
            section = parse_yaml(value, key) if isinstance(value, str) else value
            if not isinstance(section, dict | None):
                raise BadInput(f"{key} must hold `key: value` lines, not {repr(value)[:100]}.")
            if self.types.get(key) is OPTIONAL_SECTION:
                yield key, None if section is None else ON
            yield from self.flatten(section or {}, f"{key}.")

    def tree(self) -> dict[str, Any]:
        return reduce(_merge, (_nest(key, value) for key, value in self.values.items()), {})

    def with_sources(self, error: BadInput) -> BadInput:
        """Return `error`, prefixed with the files that set the keys that it names."""
        named = [source for key, source in self.sources.items() if re.search(rf"\b{re.escape(key)}\b", str(error))]
        files = [source for source in dict.fromkeys(named) if source != COMMAND_LINE]
        return BadInput(f"{', '.join(files)}: {error}") if files else error

    def _set(self, key: str, value: Any, source: str) -> None:
        if self.types.get(key) is OPTIONAL_SECTION:
            return self._set_section(key, value is ON, source)
        owners = (known for known, hint in self.types.items() if hint is not OPTIONAL_SECTION)
        owner = next((known for known in owners if key == known or key.startswith((f"{known}.", f"{known}+"))), None)
        if owner is None or key.count(".") > MAX_DEPTH:
            raise BadInput(f"unknown key {ascii(key)[1:-1][:100]}.{self._suggest(key, value)}")
        if key == "ckpt_path" and value is None:
            return  # `--print_config` writes this line, and it must not undo the option
        self.sources[owner] = source
        hint = self.types[owner]
        if key.endswith("+") or not is_simple(hint):
            self.raw.append(f"--{key}={_checked_text(key, value)}")
        elif dict in kinds_of(hint):
            self.values[owner] = self._merged(owner, key, value, source)
        elif key == owner:
            self.values[key] = convert(key, value, hint)
        else:
            raise BadInput(f"unknown key {key}: {owner} has no keys of its own.")

    def _set_section(self, key: str, is_on: bool, source: str) -> None:
        if not is_on:
            self.values = {known: value for known, value in self.values.items() if not known.startswith(f"{key}.")}
        self.values[key], self.sources[key] = {} if is_on else None, source

    def _merged(self, owner: str, key: str, value: Any, source: str) -> Any:
        """Return the value of the mapping `owner` once `key`, which is it or one of its entries, is set."""
        if key != owner:
            item = parse_yaml(value, key) if source == COMMAND_LINE and isinstance(value, str) else value
            value = _nest(key.removeprefix(f"{owner}."), item)
        hint, old = self.types[owner], self.values.get(owner)
        value = convert(owner, {} if value is None and NoneType not in kinds_of(hint) else value, hint)
        if isinstance(old, str) and str in kinds_of(hint):
            old = {"class_path": old}
        elif isinstance(old, list) and owner == "data.info_keys":
            old = dict.fromkeys(old, "last")
        if not (isinstance(old, dict) and isinstance(value, dict) and value):
            return value
        if value.get("class_path") not in (None, old.get("class_path")):
            return value
        return _merge(old, value, has_classes=owner in NAMED_CLASSES)

    def _suggest(self, key: str, value: Any) -> str:
        if "\xa0" in key:
            return " It holds a non-breaking space; use plain spaces."
        name = key.rpartition(".")[2]
        if elsewhere := [known for known in self.types if known.rpartition(".")[2] == name]:
            return f" Did you mean {' or '.join(elsewhere)}?"
        sections = {known.rpartition(".")[0] for known in self.types} - {""}
        return suggestion(key, sections if isinstance(value, dict) else ()) or suggestion(key, self.types)


def read_arguments(arguments: list[str], types: dict[str, Any]) -> tuple[list[tuple[dict[str, Any], str]], list[str]]:
    """Return each config file and option in order, as (tree, source), and the flags that take no value."""
    layers, flags = [], []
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
            layers.append((migrate_config(read_config(path, text_keys)), str(path)))
        else:
            layers.append(({name.removeprefix("--"): value}, COMMAND_LINE))
    return layers, flags


def _checked_text(key: str, value: Any) -> str:
    """Return a value as text for Lightning's parser, which has no limits of its own."""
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
